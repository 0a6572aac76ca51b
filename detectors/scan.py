"""The state of one message's scan: what a rule may read, and how it reports a finding."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Final, NamedTuple

from detectors.credentials import is_sample
from detectors.decoding import DecodedMessage, unescape
from detectors.finding import Finding, MessageKind, TooManyFindings
from detectors.structure import Region, Structure

MAX_REMEMBERED_WORDS: Final = 10_000  # by each cache of what a field's name or a label means
# What confirming may cost in a message of up to 16 MB, in estimated microseconds. It is counted and not
# timed, so that a message gets the same answer on any machine.
MAX_WORK: Final = 4_000_000
TOO_MUCH_WORK: Final = "too many findings and near misses"

# Pieces of patterns over a decoded message, where a line break is still a backslash and a letter.
START: Final = (
    rb"(?:(?<![A-Za-z0-9_])|(?<=\\[nrt])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"  # or after a colour's code
)
SPACE: Final = rb"(?:[ \t\r\n]|\\{1,8}+[nrt])"
QUOTE: Final = rb"""\\{0,63}+["']"""

_BACKSLASH = ord("\\")

# These two read backwards from a number.
_AFTER_KEY = re.compile(rb'\s{0,2}:\s?"(\\*+)\w[\w -]*+"\1\s*+(?:[nr]\\++\s*+)*+[{,]')
_AFTER_PUNCTUATION = re.compile(rb"-?(?:\s|[nrt]\\++)*+(?:[\[:,]|\Z)")
_ENDS_VALUE = re.compile(SPACE + rb"{0,64}+[,}\]]")
_TOKEN = re.compile(rb"[\w.+-]{0,400}")
_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_ESCAPE = re.compile(rb'\\*+[nrtbf"]?')


class Trigger(NamedTuple):
    """A Hyperscan pattern, and the function `confirm(scan, end)` that runs wherever a match of it ends.

    The function either reads a bounded neighbourhood, or returns the offset up to which it need not run
    again. That keeps a scan linear.
    """

    pattern: bytes
    confirm: Callable[["Scan", int], int | None]
    cost: int = 4  # about how many microseconds a call may take, beyond what it spends itself


class Scan:
    """Every offset here is in `text`, which is the decoded message if it needed decoding."""

    decoded: DecodedMessage | None = None
    media_end = 0  # where the last image or other media ends, in which no rule need run
    claimed = 0  # where the last number or name that was reported ends

    def __init__(self, raw: bytes, kind: MessageKind, limit: int) -> None:
        self.raw = self.text = raw
        self.kind, self.limit = kind, limit
        self.matches: list[tuple[int, int]] = []  # the trigger and the end of those yet to be confirmed
        self.found: list[Finding] = []
        self.exempt: list[tuple[int, int]] = []  # nothing inside one of these spans is a finding
        self.resume: dict[object, int] = {}  # by confirming function: where it may run again
        self.allowance = MAX_WORK if len(raw) < 4 * MAX_WORK else len(raw) // 4

    def decode(self) -> None:
        """Forget what was found, and read the decoded message from now on."""
        self.decoded = DecodedMessage(self.raw)
        self.text, self.matches, self.found, self.exempt, self.resume = self.decoded.text, [], [], [], {}
        self.claimed = self.media_end = 0
        vars(self).pop("structure", None)

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.text)

    def spend(self, work: int) -> None:
        """Count work against the message's allowance, and refuse the message when that runs out."""
        self.allowance -= work
        if self.allowance < 0:
            raise TooManyFindings(TOO_MUCH_WORK)

    def length_of(self, pattern: re.Pattern[bytes], position: int) -> int:
        """How many bytes the pattern matches at this offset."""
        found = pattern.match(self.text, position)
        return found.end() - position if found else 0

    def before(self, position: int, length: int) -> bytes:
        return self.text[position - length if position > length else 0 : position]

    def backwards(self, position: int, length: int) -> bytes:
        """What precedes the position, last byte first, for patterns that read to the left."""
        if position > length:
            return self.text[position - 1 : position - length - 1 : -1]
        return self.text[:position][::-1]

    def add(self, cls: str, rule: str, start: int, end: int, *, sample: bool = False) -> None:
        """Report text that is known to lie inside one string and to hold only whole escapes."""
        spelled = self.text[start:end]
        value = unescape(spelled) if _BACKSLASH in spelled else spelled.decode("utf-8", "replace")
        if cls == "secret":
            self.spend(min(len(value), 100) // 2)
            sample = sample or is_sample(value)
        self.keep(Finding(cls, rule, start, end, value, sample=sample))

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
            region = self.structure.region_at(start)
            if start < region.end and region.in_string:
                self.add(cls, rule, *self._whole(region, start, min(end, region.end)))
            elif start < region.end:
                self._add_numbers(cls, rule, region, start, min(end, region.end))
            start = self.text.find(b'"', region.end) + 1 or end

    def _add_numbers(self, cls: str, rule: str, gap: Region, start: int, end: int) -> None:
        left = start - match_length(_TOKEN, self.backwards(start, 400))
        right = min(gap.end, end + match_length(_TOKEN, self.text[end : end + 400]))
        for number in _NUMBER.finditer(self.text, max(gap.start, left), right):
            if number.end() > start and number.start() < end:
                self._add_bare(cls, rule, number.start(), number.end(), gap.depth)

    def _add_bare(self, cls: str, rule: str, start: int, end: int, depth: int) -> None:
        value = self.text[start:end].decode().removesuffix(".0")
        self.keep(Finding(cls, rule, start, end, value, bare=True, depth=depth))

    def _whole(self, string: Region, start: int, end: int) -> tuple[int, int]:
        """The span, widened so that it splits no escape or character."""
        text = self.text
        while start > string.start and (text[start - 1] == _BACKSLASH or text[start] & 0xC0 == 0x80):
            start -= 1
        if text[end - 1] == _BACKSLASH and (escape := _ESCAPE.match(text, end, string.end)):
            end = escape.end()
        while end < string.end and text[end] & 0xC0 == 0x80:
            end += 1
        return start, end


def match_length(pattern: re.Pattern[bytes], text: bytes) -> int:
    """How many of the text's first bytes the pattern matches."""
    found = pattern.match(text)
    return found.end() if found else 0
