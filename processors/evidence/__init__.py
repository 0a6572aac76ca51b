"""Checking and exporting the record. `verifier` has the checks; the other modules feed it."""
