"""Finds sensitive values and injected instructions. A pure library: no I/O, clock or keys of its own."""
