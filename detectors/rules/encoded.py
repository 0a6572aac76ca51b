"""Base64: a resource's `blob` is scanned whole, other encoded text for secrets and orders, and media not."""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Final

from msgspec.structs import replace

from detectors.credentials import FORMATS
from detectors.decoding import json_string
from detectors.finding import Finding
from detectors.masking import blob_text
from detectors.rules.secrets import is_cursor
from detectors.scan import SPACE, Scan, Trigger, match_length

ScanInside = Callable[[bytes, Scan], list[Finding]]  # scans decoded text, as a part of the given scan

_LONGEST_LEAD: Final = 16_384  # from the start of a run to its first common word
_SHORTEST_RUN: Final = 20

_BLOB = re.compile(rb'%b*+\\*+"((?:[\w+/=-]++| |\\++[nr])++)\\*+"' % SPACE)
_BASE64 = re.compile(rb"[A-Za-z0-9+/]*+")
# PNG, JPEG, GIF, RIFF, MP3, Ogg, PDF
_MEDIA = rb"iVBORw0KGgo|/9j/[24]|R0lGOD[dl]h|UklGR|SUQz[AB]|T2dnUwA|JVBERi0"

_RUN_SO_FAR = re.compile(
    rb"(?:(?![nrtbf]\\)[\w+/-])*+(?: *+(?:[rn]\\++)++(?:(?![nrtbf]\\)[\w+/-]){60,}+)*+"
)  # backwards
_RUN = re.compile(rb"[\w+/-]++(?:(?<=[\w+/-]{60})(?:\\++[rn])++ *+[\w+/-]++(?![ :.]))*+=*+")


def _spellings(word: str) -> Iterator[bytes]:
    """The three ways in which Base64 spells a word, without the characters that its neighbours share."""
    for before, shared in enumerate((0, 2, 3)):
        plain = bytes(before) + word.encode()
        yield re.escape(base64.b64encode(plain)[shared : len(plain) * 4 // 3])


def _media(scan: Scan, end: int) -> None:
    scan.media_end = end + scan.length_of(_BASE64, end)


def triggers(scan_inside: ScanInside) -> list[Trigger]:
    def findings_in(scan: Scan, encoded: bytes) -> list[Finding]:
        # Base64 within Base64 shrinks by a quarter each time, so the recursion stays linear.
        scan.spend(15 + len(encoded) // 50)
        text = blob_text(encoded.replace(b" ", b""))
        return scan_inside(json_string(text), scan) if text else []

    def blob(scan: Scan, end: int) -> int | None:
        if not (found := _BLOB.match(scan.text, end)):
            return None
        for inner in findings_in(scan, found[1]):
            scan.keep(replace(inner, start=found.start(1), end=found.end(1), bare=False, inner=inner))
        scan.resume[encoded_text] = found.end()
        return found.end()

    def encoded_text(scan: Scan, end: int) -> int:
        """Reports the whole run, since its line breaks and alphabet would not survive a splice inside it."""
        left = scan.backwards(end, min(_LONGEST_LEAD, end - scan.resume.get(encoded_text, 0)))
        start = end - match_length(_RUN_SO_FAR, left)
        scan.spend(len(left) // 500)
        stop = start + scan.length_of(_RUN, start)
        in_jwt = scan.text.startswith(b"eyJ", start) and scan.text.startswith(b".", stop)
        is_text = stop - start >= _SHORTEST_RUN and blob_text(scan.text[start : min(stop, start + 60)])
        if is_text and not in_jwt and not is_cursor(scan, start):
            inside = findings_in(scan, scan.text[start:stop])
            for cls in {each.cls for each in inside if not each.sample} & {"secret", "injection"}:
                scan.add(cls, f"{cls}.base64", start, stop)
        return stop

    common = [spelled for word in FORMATS["base64"]["words"] for spelled in _spellings(word)]
    return [
        Trigger(rb'"blob\\*"\s*:', blob),
        Trigger(_MEDIA, _media),
        Trigger(b"|".join(common), encoded_text),
    ]
