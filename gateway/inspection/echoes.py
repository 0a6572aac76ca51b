"""Finds, in a call's reply, the values that were restored in its request. No detector may know them there."""

from collections.abc import Collection, Iterator

from detectors import Finding
from detectors.decoding import DecodedMessage, unescape
from detectors.masking import escaped
from detectors.structure import Structure
from gateway.inspection.stand_ins import Hidden
from schemas.classes import ECHO_OF_PSEUDONYM, ECHO_OF_SEALED

# A shorter value is looked for only as a whole word, and a shorter line of a longer value not at all.
_DISTINCTIVE_BYTES = 8
_DEPTHS = (1, 2, 3)


def echoes(raw: bytes, restored: Collection[Hidden]) -> Iterator[Finding]:
    decoded = DecodedMessage(raw)
    text, structure = decoded.text, None
    for spelling, hidden in _spellings(restored).items():
        start = text.find(spelling)
        while start >= 0:
            end = start + len(spelling)
            if len(spelling) >= _DISTINCTIVE_BYTES or _is_whole_word(text, start, end):
                structure = structure or Structure(text)
                region = structure.region_at(start)
                if end <= region.end and (region.in_string or _is_whole_number(text, start, end)):
                    rule, span = (
                        ECHO_OF_PSEUDONYM if hidden.pseudonym else ECHO_OF_SEALED,
                        decoded.raw_span(start, end),
                    )
                    bare = not region.in_string
                    yield Finding(hidden.cls, rule, *span, unescape(spelling), bare, region.depth * bare)
            start = text.find(spelling, end)


def _spellings(restored: Collection[Hidden]) -> dict[bytes, Hidden]:
    """Line by line, since a diff puts its own marks between the lines of a key."""
    spellings: dict[bytes, Hidden] = {}
    for hidden in restored:
        lines = unescape(DecodedMessage(escaped(hidden.text, 1)).text).splitlines()
        for line in lines if len(lines) == 1 else (line for line in lines if len(line) >= _DISTINCTIVE_BYTES):
            spellings |= {escaped(line, depth): hidden for depth in _DEPTHS if line}
    return spellings


def _is_whole_word(text: bytes, start: int, end: int) -> bool:
    after_escape = text[start - 2 : start] in (b"\\n", b"\\t", b"\\r")
    return (after_escape or not text[start - 1 : start].isalnum()) and not text[end : end + 1].isalnum()


def _is_whole_number(text: bytes, start: int, end: int) -> bool:
    return text[start:end].lstrip(b"-").isdigit() and not {text[start - 1], text[end]} & set(
        b"0123456789.eE-"
    )
