"""What Customs itself writes into traffic: markers and stand-ins."""

import base64
import re

from detectors.scan import Scan, Trigger

_HEAD = b"[CUSTOMS-"
_MARKER = re.compile(rb"REDACTED:\w{1,64}(?::[\w*#.-]{1,64})?\]")
_STAND_IN = re.compile(rb"(?:SEALED|PSEUDONYM):\w{1,64}:[\w-]++\]")
# What is left of either when it has been cut short or retyped. A ticket's key, CUSTOMS-123, is neither.
_REMAINS = re.compile(
    rb"(?i:SEALED|PSEUDONYM|REDACTED):[\w:-]*+|(?:S|SE|SEAL?|SEALED?|PSEU\w*|REDAC\w*)?(?![\w.-])"
)
_BASE64_LABEL = re.compile(rb"(?:data:[\w/+.=;-]*;base64,)?")


def _mask(scan: Scan, end: int) -> int | None:
    start = end - len(_HEAD)
    if not scan.text.startswith(_HEAD, start):
        start, whole = start + 1, None
    elif whole := _STAND_IN.match(scan.text, end) or _MARKER.match(scan.text, end):
        scan.exempt.append((start, whole.end()))
    found = whole or _REMAINS.match(scan.text, end)
    if found and scan.kind == "arguments" and (b":" in found[0] or scan.text.startswith(_HEAD, start)):
        scan.add(
            "mask",
            "mask.marker" if found[0].upper().startswith(b"R") else "mask.stand_in",
            start,
            found.end(),
        )
    return found.end() if found else None


def _encoded_mask(scan: Scan, end: int) -> int | None:
    """Reports the whole string, which is taken to be Base64."""
    if scan.kind != "arguments":
        return None
    string = scan.structure.region_at(end - 1)
    scan.add("mask", "mask.base64", string.start + scan.length_of(_BASE64_LABEL, string.start), string.end)
    return string.end


def _in_base64(before: int) -> bytes:
    """A pattern for the head as Base64 spells it after so many other bytes, wherever lines are broken."""
    plain = bytes(before) + _HEAD
    letters = base64.b64encode(plain)[(0, 2, 3)[before] : len(plain) * 4 // 3]
    return rb"(?:\\[nr]){0,2}".join(bytes([letter]) for letter in letters)


TRIGGERS = [
    Trigger(rb"(?i:CUSTOMS-)", _mask),
    Trigger(b"|".join(map(_in_base64, range(3))), _encoded_mask),
]
