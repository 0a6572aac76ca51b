"""Base64: the text in a resource's `blob` is read, and media is left alone."""

import re
from collections.abc import Callable

from detectors.finding import Finding, Kind
from detectors.masking import blob_text
from detectors.page import SPACE, Page, Rule
from detectors.view import quote

_VALUE = re.compile(rb'%b*+\\*+"((?:[\w+/=-]++| |\\++[nr])++)\\*+"' % SPACE)


_BASE64 = re.compile(rb"[A-Za-z0-9+/]*+")
_MEDIA = (
    rb"iVBORw0KGgo|/9j/[24]|R0lGOD[dl]h|UklGR|SUQz[AB]|T2dnUwA|JVBERi0"  # PNG, JPEG, GIF, RIFF, MP3, Ogg, PDF
)


def _media(page: Page, end: int) -> int | None:
    if rest := _BASE64.match(page.text, end):
        page.exempt.append(rest.span())
    return rest.end() if rest else None


def rules(scan: Callable[[bytes, Kind], list[Finding]]) -> list[Rule]:
    def confirm(page: Page, end: int) -> int | None:
        if not (found := _VALUE.match(page.text, end)):
            return None
        # Base64 within Base64 shrinks by a quarter each time, so the recursion stays linear.
        if text := blob_text(found[1]):
            for inner in scan(quote(text), page.kind):
                page.keep(Finding(inner.cls, inner.rule, *found.span(1), inner.value, inner=inner))
        return found.end()

    return [Rule(rb'"blob\\*"\s*:', confirm), Rule(_MEDIA, _media)]
