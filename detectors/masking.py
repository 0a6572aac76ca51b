"""Replaces findings in a message, and leaves every other byte as it was."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import groupby
from operator import attrgetter

from detectors.decoding import DecodedMessage, json_string, unescape
from detectors.finding import Finding
from detectors.structure import Structure

Replacement = tuple[Finding, bytes]  # what takes the finding's place, which must need no escapes
# Gives the replacements for a document's findings. Both are in the order of their starts.
Spell = Callable[[bytes, Sequence[Finding]], Iterable[Replacement]]

_VIEW_BYTES = 1024
_class, _inner, _start = attrgetter("cls"), attrgetter("inner"), attrgetter("start")
_span = attrgetter("start", "end")


def marker(cls: str, hint: str = "") -> str:
    """The text that stands for a redacted value of this class."""
    return f"[CUSTOMS-REDACTED:{cls}:{hint}]" if hint else f"[CUSTOMS-REDACTED:{cls}]"


def blob_text(encoded: bytes) -> str | None:
    """The text in a Base64 string, or None when it is binary. Bytes that are not UTF-8 survive."""
    try:
        data = base64.b64decode(unescape(encoded) + "==", altchars=b"-_")
    except ValueError:
        return None
    text = data.decode(errors="surrogateescape")
    unreadable = len(data) - len(text.encode(errors="ignore")) + data.count(0)
    return text if unreadable * 8 <= len(data) else None


def escaped(text: str, depth: int) -> bytes:
    """The text as it is written inside so many JSON strings."""
    is_plain = text.isprintable() and '"' not in text and "\\" not in text
    for _ in range(0 if is_plain else depth):
        text = json_string(text)[1:-1].decode()
    return text.encode()


class Depths:
    """Says how many strings enclose an offset of a message. It reads the message only if it is asked."""

    def __init__(self, raw: bytes) -> None:
        self._raw = raw

    @cached_property
    def _read(self) -> tuple[DecodedMessage, Structure]:
        decoded = DecodedMessage(self._raw)
        return decoded, Structure(decoded.text)

    def at(self, offset: int) -> int:
        decoded, structure = self._read
        return structure.region_at(decoded.position(offset)).depth


@cache
def _marker_bytes(cls: str) -> bytes:
    return marker(cls).encode()


def _markers(_raw: bytes, found: Sequence[Finding]) -> Iterable[Replacement]:
    return zip(found, map(_marker_bytes, map(_class, found)), strict=True)


def _in_base64(raw: bytes, found: Iterable[Finding], spell: Spell) -> Iterator[Replacement]:
    """Each Base64 text again, with the findings inside it replaced."""
    for (start, end), group in groupby(found, _span):
        outer = list(group)
        document = json_string(blob_text(DecodedMessage(raw[start:end]).text) or "")
        text = json.loads(splice(document, [each.inner for each in outer if each.inner], spell))
        yield outer[0], base64.b64encode(text.encode(errors="surrogateescape"))


def splice(raw: bytes, found: Sequence[Finding], spell: Spell = _markers) -> bytes:
    """The message with each finding replaced, still valid JSON at every depth, in linear time.

    What replaces a number is quoted. Where findings overlap, all that they cover is removed; one that lies
    inside another leaves no replacement of its own.
    """
    found = sorted(found, key=_start)
    if any(map(_inner, found)):
        plain = spell(raw, [each for each in found if not each.inner])
        both = [*_in_base64(raw, filter(_inner, found), spell), *plain]
        replacements: Iterable[Replacement] = sorted(both, key=lambda each: each[0].start)
    else:
        replacements = spell(raw, found)
    # A view saves copying the text between findings twice, but is itself larger than a short piece.
    source = memoryview(raw) if len(raw) > _VIEW_BYTES * len(found) else raw
    pieces: list[bytes | memoryview] = []
    previous, done = -1, 0
    for finding, new in replacements:
        if finding.end <= done:
            continue
        if finding.bare:
            quote = escaped('"', finding.depth)
            new = quote + new + quote
        if finding.start == previous:
            pieces[-1] = new
        else:
            pieces += source[done : finding.start], new
        previous, done = finding.start, finding.end
    pieces.append(source[done:])
    return b"".join(pieces)
