"""Base64: the text in a resource's `blob` is read, and media is left alone."""

import re
from collections.abc import Callable

from detectors.decoding import json_string
from detectors.finding import Finding, MessageKind
from detectors.masking import blob_text
from detectors.scan import SPACE, Scan, Trigger

_VALUE = re.compile(rb'%b*+\\*+"((?:[\w+/=-]++| |\\++[nr])++)\\*+"' % SPACE)


_BASE64 = re.compile(rb"[A-Za-z0-9+/]*+")
_MEDIA = (
    rb"iVBORw0KGgo|/9j/[24]|R0lGOD[dl]h|UklGR|SUQz[AB]|T2dnUwA|JVBERi0"  # PNG, JPEG, GIF, RIFF, MP3, Ogg, PDF
)


def _media(scan: Scan, end: int) -> int | None:
    if rest := _BASE64.match(scan.text, end):
        scan.exempt.append(rest.span())
    return rest.end() if rest else None


def triggers(scan_json: Callable[[bytes, MessageKind], list[Finding]]) -> list[Trigger]:
    def confirm(scan: Scan, end: int) -> int | None:
        if not (found := _VALUE.match(scan.text, end)):
            return None
        # Base64 within Base64 shrinks by a quarter each time, so the recursion stays linear.
        if text := blob_text(found[1]):
            for inner in scan_json(json_string(text), scan.kind):
                scan.keep(Finding(inner.cls, inner.rule, *found.span(1), inner.value, inner=inner))
        return found.end()

    return [Trigger(rb'"blob\\*"\s*:', confirm), Trigger(_MEDIA, _media)]
