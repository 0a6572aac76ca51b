r"""Decodes the escapes and look-alikes that hide a message's text, and maps offsets to the bytes as sent.

The decoded text is still JSON of the same structure, in UTF-8. `\uXXXX`, `\/` and percent escapes are read,
compatibility forms are folded, tag characters become the ASCII they spell, and invisible characters and
terminal colours are gone.
What JSON must escape stays escaped, in its short form: a quote at depth d follows 2**d - 1 backslashes.
"""

import json
import re
import unicodedata
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import accumulate
from typing import Final
from urllib.parse import unquote_to_bytes

from detectors.patterns import occurring

MAX_REMEMBERED_SPELLINGS: Final = 50_000
_BLOCK_BYTES: Final = 16_384
_SMALL_BLOCK_BYTES: Final = 1024
_DENSE_ESCAPES: Final = 40  # more than one in so many bytes
_BEYOND_ASCII: Final = bytes(range(128, 256))

# The UTF-8 blocks that hold characters which fold to ASCII or to nothing.
_FOLDED_UTF8 = (
    rb"\xc2[\xa0\xad]|\xcd\x8f|\xd8\x9c|\xd9[\xa0-\xa9]|\xdb[\xb0-\xb9]"
    rb"|\xe1\xa0\x8e|\xe3\x80\x80|\xe3\x85\xa4"
    rb"|\xe2[\x80-\x85\x88\x91-\x93][\x80-\xbf]|\xef[\xac\xb8\xb9\xbb-\xbe][\x80-\xbf]"
    rb"|\xf0\x9d[\x90-\x9f][\x80-\xbf]|\xf0\x9f\x84[\x80-\xbf]|\xf3\xa0[\x80-\x87][\x80-\xbf]"
)
_HEX = rb"[0-9a-fA-F]"
_PERCENT = (
    rb"%(?:25)?(?:[2-7]" + _HEX + rb"|0[9aAdD])|%[c-fC-F]" + _HEX + rb"(?:%[89abAB]" + _HEX + rb"){1,3}"
)

_ANY_ESCAPE = rb"\\u" + _HEX + rb"{4}|\\/"
_SORTS = (_ANY_ESCAPE, _PERCENT, _FOLDED_UTF8)
# For Hyperscan: matches wherever a message differs from its decoded text.
NEEDS_DECODING: Final = b"|".join(_SORTS)

_TERMINAL_CODE = rb"u001[bB](?:\[(?!CUSTOMS-)[0-9;:?]{0,40}[A-Za-z]|\(B)"  # never the head of a mask
_SURROGATE_PAIR = rb"u[dD][89abAB]%b{2}\\++u[dD][c-fC-F]%b{2}" % (_HEX, _HEX)
_UNICODE_ESCAPE = rb"\\(?<!\\\\)\\*+(?:%b|%b|u%b{4}|/)" % (_TERMINAL_CODE, _SURROGATE_PAIR, _HEX)
_BETWEEN_SPELLINGS = re.compile(rb'[ ,."]')
_PLAIN = re.compile(rb"[^%\\\x80-\xff]*+")
_FOLDS = re.compile(_FOLDED_UTF8)
_ESCAPE = re.compile(r'\\+([nrtbf"]?)')
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", '"': '"', "": "\\"}
_LOOK_ALIKES = dict(zip("‐‑‒–−‘’“”", "-----''''", strict=True))
_INVISIBLE = re.compile("[\u034f\u3164\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_TAGS = range(0xE0020, 0xE007F)


def _fold(character: str) -> str:
    """The plain text that a character stands for. Never a quote or a backslash, which are structure."""
    if ord(character) in _TAGS:
        folded = chr(ord(character) - 0xE0000)
    elif character.isascii():
        folded = character
    elif not _FOLDS.fullmatch(character.encode(errors="replace")):
        return character
    elif unicodedata.category(character) == "Cf" or _INVISIBLE.match(character):
        return ""
    elif character.isdecimal():
        return str(int(character))
    else:
        folded = _LOOK_ALIKES.get(character) or unicodedata.normalize("NFKC", character)
    return folded.replace('"', "'").replace("\\", "/") if folded.isprintable() else " "


def _read_escape(spelling: bytes) -> bytes:
    body = spelling.lstrip(b"\\")
    run = len(spelling) - len(body)
    own = run & -run  # an escape at depth d has 2**d backslashes; any before them are text
    if body[:5].lower() == b"u001b":  # a colour shows as nothing, and a move of the cursor as a gap
        return b"\\" * (run - own) + (b"" if body.endswith((b"m", b"K", b"(B")) else b" ")
    character: str = json.loads(b'"\\' + re.sub(rb"\\+", rb"\\", body) + b'"')
    if character in '"\\':
        return b"\\" * (run + own - 1) + character.encode()
    if character in "\n\r\t":
        return b"\\" * (run - 1) + json.dumps(character)[1:-1].encode()
    return b"\\" * (run - own) + _fold(character).encode(errors="replace")


def _read(spelling: bytes) -> bytes:
    if spelling.startswith(b"\\"):
        return _read_escape(spelling)
    encoded = unquote_to_bytes(spelling.replace(b"%25", b"%") if len(spelling) > 3 else spelling)
    return "".join(map(_fold, encoded.decode(errors="replace"))).encode()


_read_short = lru_cache(MAX_REMEMBERED_SPELLINGS)(_read)


@cache
def _spellings(sorts: tuple[bytes, ...]) -> re.Pattern[bytes]:
    """A pattern for just these sorts of spelling, since one that begins with one byte is much faster."""
    return re.compile(b"(%b)" % b"|".join(_UNICODE_ESCAPE if sort == _ANY_ESCAPE else sort for sort in sorts))


def _blocks(raw: bytes, size: int) -> Iterator[bytes]:
    """The message in pieces that split no spelling, so that no step holds the interpreter for long."""
    start = 0
    while cut := _BETWEEN_SPELLINGS.search(raw, start + size):
        yield raw[start : cut.end()]
        start = cut.end()
    yield raw[start:]


def _decode_block(block: bytes) -> tuple[bytes, int]:
    """The block in UTF-8 and its escapes' length, if all are alike and beyond ASCII. Else itself and 0."""
    if (count := block.count(b"\\u")) and block.isascii() and b"\\\\\\u" not in block:
        shallow = block.replace(b"\\\\u", b"\\u")
        with suppress(UnicodeError):
            text = shallow.decode("raw_unicode_escape")
            alike = len(block) - len(shallow) in (0, count)
            if alike and len(text) - len(text.encode("ascii", "ignore")) == count:
                return text.encode(), 6 if len(block) == len(shallow) else 7
    return block, 0


class _BulkDecoded:
    """Reads `\\uXXXX` escapes a block at a time, which is faster for text that is mostly escapes."""

    def __init__(self, raw: bytes) -> None:
        blocks = list(_blocks(raw, _SMALL_BLOCK_BYTES))
        # A block that could not be cut stays as it is, because each look-up reads one block.
        self._blocks = [
            _decode_block(each) if len(each) < 4 * _SMALL_BLOCK_BYTES else (each, 0) for each in blocks
        ]
        self._raw_starts = list(accumulate(map(len, blocks[:-1]), initial=0))
        self._starts = list(accumulate((len(each) for each, _ in self._blocks[:-1]), initial=0))
        self.text = b"".join(each for each, _ in self._blocks)

    def raw_position(self, position: int) -> int:
        index = bisect_right(self._starts, position) - 1
        (block, escape), length = self._blocks[index], position - self._starts[index]
        if escape:
            plain = len(block[:length].translate(None, _BEYOND_ASCII))
            length = plain + escape * (len(block[:length].decode(errors="ignore")) - plain)
        return self._raw_starts[index] + length

    def position(self, raw_position: int) -> int:
        index = bisect_right(self._raw_starts, raw_position) - 1
        start, block = self._starts[index], self._blocks[index][0]
        return start + bisect_left(range(start, start + len(block)), raw_position, key=self.raw_position)


class DecodedMessage:
    """`text` is the message as its reader sees it."""

    def __init__(self, raw: bytes) -> None:
        # Plain and respelled pieces alternate; these are the offsets at which each ends.
        self._raw_ends, self._ends = array("q", [0]), array("q", [0])
        is_dense = occurring(raw, _ANY_ESCAPE) and raw.count(b"\\u") * _DENSE_ESCAPES > len(raw)
        self._bulk = _BulkDecoded(raw) if is_dense else None
        parts = []
        for block in _blocks(self._bulk.text if self._bulk else raw, _BLOCK_BYTES):
            sorts = occurring(block, *_SORTS)
            pieces = [*_spellings(sorts).split(block), b""] if sorts else [block, b""]
            self._raw_ends.extend(accumulate(map(len, pieces), initial=self._raw_ends.pop()))
            readings = {each: (_read_short if len(each) <= 16 else _read)(each) for each in set(pieces[1::2])}
            pieces[1::2] = map(readings.__getitem__, pieces[1::2])
            self._ends.extend(accumulate(map(len, pieces), initial=self._ends.pop()))
            parts.append(b"".join(pieces))
        self.text = b"".join(parts)

    def raw_span(self, start: int, end: int) -> tuple[int, int]:
        """The bytes as sent that read as this non-empty span; a respelled character is taken whole."""
        ends, raw = self._ends, self._raw_ends
        first, last = bisect_right(ends, start) - 1, bisect_left(ends, end) - 1
        start = raw[first] if first % 2 else raw[first] + start - ends[first]
        end = raw[last + 1] if last % 2 else raw[last] + end - ends[last]
        bulk = self._bulk
        return (bulk.raw_position(start), bulk.raw_position(end)) if bulk else (start, end)

    def position(self, raw_position: int) -> int:
        raw_position = self._bulk.position(raw_position) if self._bulk else raw_position
        piece = min(bisect_right(self._raw_ends, raw_position), len(self._raw_ends) - 1) - 1
        return self._ends[piece] + (0 if piece % 2 else raw_position - self._raw_ends[piece])


def unescape(text: bytes) -> str:
    """Decoded text, without the escapes of any depth."""
    decoded = text.decode(errors="replace")
    return _ESCAPE.sub(lambda escape: _CONTROLS[escape[1]], decoded) if "\\" in decoded else decoded


def as_read(spelled: bytes) -> str:
    """A piece of a JSON string as its reader sees it."""
    return spelled.decode() if _PLAIN.fullmatch(spelled) else unescape(DecodedMessage(spelled).text)


def json_string(text: str) -> bytes:
    """Any text, lone surrogates included, as a JSON string."""
    return json.encoder.encode_basestring(text).encode(errors="backslashreplace")
