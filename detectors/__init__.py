"""Finds personal data, secrets and injected instructions in JSON messages and text. No I/O.

A message is never parsed as a whole. `decoding` undoes the escapes that hide text, one Hyperscan pass in
`scanner` finds the places worth a look, the `rules` confirm each one, and `masking` splices over them.
The slower tier is `detectors.deep`, which this package does not import.
"""

from detectors.finding import Finding, MessageKind, TooManyFindings, fingerprint, fingerprints
from detectors.masking import marker, splice
from detectors.scanner import Scanner

__all__ = [
    "Finding",
    "MessageKind",
    "Scanner",
    "TooManyFindings",
    "fingerprint",
    "fingerprints",
    "marker",
    "splice",
]
