"""Replaces findings in a message, and leaves every other byte as it was."""

import base64
import json
from collections.abc import Iterable
from functools import cached_property

from detectors.decoding import DecodedMessage, json_string, unescape
from detectors.finding import Finding
from detectors.structure import Structure

Replacement = tuple[Finding, str | int | None]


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
    for _ in range(depth):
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


def _spliced_blob(encoded: bytes, replacements: list[Replacement]) -> bytes:
    text = json.loads(splice(json_string(blob_text(DecodedMessage(encoded).text) or ""), replacements))
    return base64.b64encode(text.encode(errors="surrogateescape"))


def splice(raw: bytes, replacements: Iterable[Replacement]) -> bytes:
    """The message with each finding replaced, still valid JSON at every depth, in linear time.

    Text is escaped for its place, and quoted where it replaces a number. Where findings overlap, all that
    they cover is removed; one that lies inside another leaves no replacement of its own.
    """
    pieces: list[bytes] = []
    blobs: dict[tuple[int, int], tuple[int, list[Replacement]]] = {}
    depths, done = Depths(raw), 0
    for finding, new in sorted(replacements, key=lambda each: (each[0].start, -each[0].end)):
        start, end, inner = finding.start, finding.end, finding.inner
        if inner is not None and (end > done or (start, end) in blobs):
            blobs.setdefault((start, end), (len(pieces) + 1, []))[1].append((inner, new))
        if end <= done:
            continue
        if not isinstance(new, str):
            spelled = b"null" if new is None else b"%d" % new
        elif finding.bare:
            spelled = escaped(json_string(new).decode(), finding.depth)
        elif new.isprintable() and '"' not in new and "\\" not in new:
            spelled = new.encode()
        else:
            spelled = escaped(new, depths.at(start))
        pieces += raw[done:start], spelled
        done = end
    for (start, end), (index, inside) in blobs.items():
        pieces[index] = _spliced_blob(raw[start:end], inside)
    pieces.append(raw[done:])
    return b"".join(pieces)
