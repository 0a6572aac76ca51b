"""Users' own classes, by pattern and by word list. Their field names are in `field_types`."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

from detectors.scan import Scan
from schemas.config.detection import CustomClass, compile_pattern

# RE2 finds one match in linear time, but may read far ahead for each of many. A window bounds that.
MAX_MATCH_BYTES: Final = 1024
_WINDOW_BYTES: Final = 4 * MAX_MATCH_BYTES

_ESCAPES = {
    b"\\" * run + letter: (b" " if letter == b"t" else b"\n") * (run + 1)
    for letter, runs in {b'"': (3, 1, 0), b"n": (2, 1), b"r": (2, 1), b"t": (2, 1)}.items()
    for run in runs
}


def _matches(pattern: Any, text: bytes) -> Iterator[tuple[int, int]]:
    position = 0
    while position < len(text):
        stop = position + _WINDOW_BYTES
        found = pattern.search(text, position, stop)
        if not found or found.start() > stop - MAX_MATCH_BYTES:
            position = stop - MAX_MATCH_BYTES
        else:
            yield found.span()
            position = max(found.end(), found.start() + 1)


def _word_list(words: list[str]) -> str:
    def whole(word: str) -> str:
        # RE2's \b knows only ASCII.
        left, right = (r"\b" if end.isascii() and end.isalnum() else "" for end in (word[0], word[-1]))
        return left + r"\s+".join(map(re.escape, word.split())) + right

    return "(?i)" + "|".join(whole(word) for word in sorted(words, key=len, reverse=True))


def sweeps(classes: Mapping[str, CustomClass]) -> list[Callable[[Scan], None]]:
    searches = [
        (cls, f"{cls}.{kind}", compile_pattern(pattern))
        for cls, definition in classes.items()
        for kind, patterns in (
            ("pattern", definition.patterns),
            ("word", [_word_list(definition.words)][: len(definition.words)]),
        )
        for pattern in patterns
    ]

    def sweep(scan: Scan) -> None:
        # With each string on lines of its own, `^`, `$` and `\b` mean what their author meant.
        lines = scan.text
        for escape, blank in _ESCAPES.items():
            lines = lines.replace(escape, blank)
        for cls, rule, pattern in searches:
            for start, end in _matches(pattern, lines):
                scan.add_anywhere(cls, rule, start, end)

    return [sweep] if searches else []
