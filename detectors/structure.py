"""Finds the string or gap that an offset lies in, following JSON inside strings to any depth.

Only findings whose surroundings leave a doubt come here. Each string is examined at most once.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import NamedTuple

_OPENS_JSON = re.compile(rb'(?: |\\++[nrt])*+(?:[\[{]|\\++")')


class Region(NamedTuple):
    """The inside of a string that holds no JSON, or the gap between two strings."""

    start: int
    end: int
    depth: int  # how many strings enclose it
    in_string: bool


@cache
def delimiters(depth: int) -> re.Pattern[bytes]:
    """Matches up to and including the next quote that opens or closes a string inside `depth` others."""
    backslash = rb"\\{%d}" % 2**depth  # as the strings of this level spell it
    delimiter = rb'\\{%d}"' % (2**depth - 1)
    return re.compile(
        rb'(?:[^"\\]++|(?:%b){2}|%b%b|\\++(?!"))*+(%b)' % (*[backslash] * 2, delimiter, delimiter)
    )


def _is_json(text: bytes, depth: int) -> bool:
    """Whether a string's inside is a JSON document, or one on each line."""
    with suppress(ValueError, RecursionError):
        decoded = text.decode(errors="replace")
        for _ in range(depth):
            decoded = json.loads(f'"{decoded}"', strict=False)
        with suppress(ValueError):
            json.loads(decoded, strict=False, parse_int=len)
            return True
        json.loads("[" + ",".join(filter(str.strip, decoded.split("\n"))) + "]", parse_int=len)
        return True
    return False


class Structure:
    """An index of the strings in a span of JSON, which lies inside `depth` other strings."""

    def __init__(self, text: bytes, start: int = 0, end: int | None = None, depth: int = 0) -> None:
        self._text, self._depth = text, depth
        self._children: dict[int, Structure | None] = {}
        # Once the escaped backslashes and quotes are blanked out, every delimiter that is left is a real one.
        backslash = b"\\" * 2**depth
        delimiter, span = backslash[1:] + b'"', text[start:end]
        for escape in (backslash * 2, backslash + delimiter):
            span = span.replace(escape, bytes(len(escape)))
        # Gaps and strings alternate: piece i starts at _starts[i], and a delimiter ends it.
        self._delimiter = len(delimiter)
        lengths = map(self._delimiter.__add__, map(len, span.split(delimiter)))
        self._starts = list(accumulate(lengths, initial=start))

    def region_at(self, position: int) -> Region:
        piece = bisect_right(self._starts, position, hi=len(self._starts) - 1) - 1
        child = self._child(piece)
        return child.region_at(position) if child else self._region(piece)

    def strings(self) -> Iterator[Region]:
        """Every string that holds no JSON, in order."""
        for piece in range(1, len(self._starts) - 1, 2):
            child = self._child(piece)
            yield from child.strings() if child else (self._region(piece),)

    def _region(self, piece: int) -> Region:
        end = self._starts[piece + 1] - self._delimiter
        return Region(self._starts[piece], end, self._depth + piece % 2, bool(piece % 2))

    def _child(self, piece: int) -> "Structure | None":
        start, end, depth, in_string = self._region(piece)
        if not in_string:
            return None
        if piece not in self._children:
            nested = _OPENS_JSON.match(self._text, start, end) and _is_json(self._text[start:end], depth)
            self._children[piece] = Structure(self._text, start, end, depth) if nested else None
        return self._children[piece]
