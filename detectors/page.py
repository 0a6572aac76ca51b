"""One message under examination: what a rule is, what it may ask, and how it reports."""

import re
from collections.abc import Callable
from typing import Final, NamedTuple, TypeVar

from detectors.finding import Finding, Kind, TooManyFindings
from detectors.structure import Place, Structure
from detectors.view import View, unescape

MAX_REMEMBERED_WORDS: Final = 10_000

Key = TypeVar("Key")
Value = TypeVar("Value")

# Pieces of patterns over a view, where a line break is still a backslash and a letter.
START: Final = rb"(?:(?<=\\[nrt])|(?<![A-Za-z0-9_]))"
SPACE: Final = rb"(?:[ \t\r\n]|\\{1,8}+[nrt])"
QUOTE: Final = rb"""\\{0,63}+["']"""

_BACKSLASH = ord("\\")
_new = tuple.__new__

# These two read backwards from a number.
_AFTER_KEY = re.compile(rb'\s{0,2}:\s?"(\\*+)\w[\w -]*+"\1\s*+(?:[nr]\\++\s*+)*+[{,]')
_AFTER_PUNCTUATION = re.compile(rb"-?(?:\s|[nrt]\\++)*+(?:[\[:,]|\Z)")
_ENDS_VALUE = re.compile(SPACE + rb"{0,64}+[,}\]]")
_TOKEN = re.compile(rb"[\w.+-]{0,400}")
_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_ESCAPE = re.compile(rb'\\*+[nrtbf"]?')


class Rule(NamedTuple):
    """`confirm(page, end)` runs wherever the Hyperscan pattern `trigger` ends.

    It either reads a bounded neighbourhood, or returns the offset up to which it need not run again.
    That keeps a scan linear.
    """

    trigger: bytes
    confirm: Callable[["Page", int], int | None]


class Page:
    __slots__ = (
        "_structure", "candidates", "claimed", "exempt", "found", "kind", "limit", "resume", "text", "view"
    )  # fmt: skip

    def __init__(self, text: bytes, kind: Kind, limit: int, view: View | None = None) -> None:
        self.text, self.kind, self.limit, self.view = text, kind, limit, view
        self.found: list[Finding] = []  # in the view's offsets
        self.exempt: list[tuple[int, int]] = []  # spans that are our own: nothing inside one is a finding
        self.resume: dict[object, int] = {}
        self.candidates = 0
        self.claimed = 0  # where the last number that was reported ends
        self._structure: Structure | None = None

    @property
    def structure(self) -> Structure:
        if self._structure is None:
            self._structure = Structure(self.text)
        return self._structure

    def before(self, position: int, length: int) -> bytes:
        return self.text[position - length if position > length else 0 : position]

    def backwards(self, position: int, length: int) -> bytes:
        """What precedes the position, last byte first, for patterns that read to the left."""
        if position > length:
            return self.text[position - 1 : position - length - 1 : -1]
        return self.text[:position][::-1]

    def add(self, cls: str, rule: str, start: int, end: int) -> None:
        """Report text that is known to lie inside one string and to hold only whole escapes."""
        value = self.text[start:end].decode("utf-8", "replace")
        if "\\" in value:
            value = unescape(self.text[start:end])
        found = self.found
        found.append(_new(Finding, (cls, rule, start, end, value, False, 0, None)))
        if len(found) > self.limit:
            raise TooManyFindings(f"more than {self.limit} findings")

    def keep(self, finding: Finding) -> None:
        self.found.append(finding)
        if len(self.found) > self.limit:
            raise TooManyFindings(f"more than {self.limit} findings")

    def add_number(self, cls: str, rule: str, start: int, end: int) -> None:
        """Report a span without quotes or escapes, which may be a JSON number or a part of one."""
        self.claimed = end
        if start and self.text[start - 1] == 0x22:
            return self.add(cls, rule, start, end)
        left = self.backwards(start, 96)
        if (key := _AFTER_KEY.match(left)) and _ENDS_VALUE.match(self.text, end):
            if _NUMBER.fullmatch(self.text, start, end):
                return self._add_bare(cls, rule, start, end, len(key[1]).bit_length())
        elif not _AFTER_PUNCTUATION.match(left):
            return self.add(cls, rule, start, end)
        return self.add_anywhere(cls, rule, start, end)

    def add_anywhere(self, cls: str, rule: str, start: int, end: int) -> None:
        """Report any span: it is cut at the ends of strings, and grown to whole escapes and numbers."""
        while start < end:
            place = self.structure.place(start)
            if start < place.end and place.in_string:
                self.add(cls, rule, *self._whole(place, start, min(end, place.end)))
            elif start < place.end:
                self._add_numbers(cls, rule, place, start, min(end, place.end))
            start = self.text.find(b'"', place.end) + 1 or end

    def _add_numbers(self, cls: str, rule: str, gap: Place, start: int, end: int) -> None:
        left = start - span_of(_TOKEN, self.backwards(start, 400))
        right = min(gap.end, end + span_of(_TOKEN, self.text[end : end + 400]))
        for number in _NUMBER.finditer(self.text, max(gap.start, left), right):
            if number.end() > start and number.start() < end:
                self._add_bare(cls, rule, number.start(), number.end(), gap.depth)

    def _add_bare(self, cls: str, rule: str, start: int, end: int, depth: int) -> None:
        value = self.text[start:end].decode().removesuffix(".0")
        self.keep(Finding(cls, rule, start, end, value, bare=True, depth=depth))

    def _whole(self, string: Place, start: int, end: int) -> tuple[int, int]:
        text = self.text
        while start > string.start and (text[start - 1] == _BACKSLASH or text[start] & 0xC0 == 0x80):
            start -= 1
        if text[end - 1] == _BACKSLASH and (escape := _ESCAPE.match(text, end, string.end)):
            end = escape.end()
        while end < string.end and text[end] & 0xC0 == 0x80:
            end += 1
        return start, end


def span_of(pattern: re.Pattern[bytes], text: bytes) -> int:
    """How many of the text's first bytes the pattern matches."""
    found = pattern.match(text)
    return found.end() if found else 0


class Memo(dict[Key, Value]):
    """Remembers a function of short words, such as field names, up to a limit."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        if len(self) >= MAX_REMEMBERED_WORDS:
            self.clear()
        value = self[key] = self._compute(key)
        return value
