"""Finds, in a call's reply, the values that were restored in its request. No detector may know them there."""

import json
from collections.abc import Collection, Iterator

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from detectors import Finding, splice
from detectors.decoding import DecodedMessage, as_read, json_string, unescape
from detectors.masking import escaped
from detectors.structure import Structure
from gateway.inspection.stand_ins import Hidden
from schemas.classes import ECHO_OF_PSEUDONYM, ECHO_OF_SEALED

# A shorter value is looked for only as a whole word, and a shorter line of a longer value not at all.
_DISTINCTIVE_BYTES = 8
_DEPTHS = (1, 2, 3)
# A password may be one of the protocol's own words. Masking that would break the reply, and give it away.
_PROTOCOL_WORDS = frozenset(
    b"jsonrpc 2.0 id result error code message data content type text complete resource uri".split()
)


class Echoes:
    """Searches for all of the values in one pass, however many they are."""

    def __init__(self, restored: Collection[Hidden]) -> None:
        self._spellings = list(_spellings(restored).items())
        self._search = BytesAhoCorasick(
            [spelling for spelling, _ in self._spellings],
            MatchKind.LeftmostLongest,
            Implementation.NoncontiguousNFA,  # the quickest to build
        )

    def find(self, raw: bytes) -> Iterator[Finding]:
        decoded = DecodedMessage(raw)
        text, structure = decoded.text, None
        for index, start, end in self._search.find_matches_as_indexes(text):
            spelling, hidden = self._spellings[index]
            if len(spelling) < _DISTINCTIVE_BYTES and not is_whole_word(text, start, end):
                continue
            structure = structure or Structure(text)
            region = structure.region_at(start)
            if spelling in _PROTOCOL_WORDS and region[:3] == (start, end, 1):
                continue
            if end <= region.end and (region.in_string or _is_whole_number(text, start, end)):
                rule, bare = ECHO_OF_PSEUDONYM if hidden.pseudonym else ECHO_OF_SEALED, not region.in_string
                span = decoded.raw_span(start, end)
                yield Finding(hidden.cls, rule, *span, unescape(spelling), bare, region.depth * bare)

    def mask(self, text: str) -> str:
        """For text that is no message, such as an error page: a marker in place of each value."""
        raw = json_string(text)
        found = list(self.find(raw))
        return str(json.loads(splice(raw, found))) if found else text


def _spellings(restored: Collection[Hidden]) -> dict[bytes, Hidden]:
    """Line by line, since a diff puts its own marks between the lines of a key."""
    spellings: dict[bytes, Hidden] = {}
    for hidden in restored:
        lines = as_read(escaped(hidden.text, 1)).splitlines()
        for line in lines if len(lines) == 1 else (line for line in lines if len(line) >= _DISTINCTIVE_BYTES):
            spellings |= {escaped(line, depth): hidden for depth in _DEPTHS if line}
    return spellings


def is_whole_word(text: bytes, start: int, end: int) -> bool:
    after_escape = text[start - 2 : start] in (b"\\n", b"\\t", b"\\r")
    return (after_escape or not text[start - 1 : start].isalnum()) and not text[end : end + 1].isalnum()


def _is_whole_number(text: bytes, start: int, end: int) -> bool:
    return text[start:end].lstrip(b"-").isdigit() and not {text[start - 1], text[end]} & set(
        b"0123456789.eE-"
    )
