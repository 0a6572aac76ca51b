"""Search-and-replace edits, whose texts are parts of a file and may lack what gave a value away.

A table's header, or the full name that a lone first name refers to, stays in the file, out of the edit.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from detectors import Finding
from gateway.inspection.echoes import is_whole_word
from gateway.protocol import jsontext
from gateway.protocol.jsontext import Path, Span
from schemas.classes import PII

Edit = tuple[Path, Path]  # of the text to search for, and of its replacement

_SEARCH = re.compile(r"(?i)(?:old|original|search|find)_?(?:text|str|string|content)?")
_REPLACEMENT = re.compile(r"(?i)(?:new|replace|replacement)_?(?:text|str|string|content|with)?")
_SEPARATOR = re.compile(rb"[,;|:=]|\\[nt]")


def edits_in(value: Any, declared: Collection[str], path: Path = ()) -> Iterator[Edit]:
    """Each edit in the arguments. Only `declared` names count, since a server ignores the others."""
    if isinstance(value, dict):
        search, replacement = (
            [key for key in value if key in declared and name.fullmatch(key)]
            for name in (_SEARCH, _REPLACEMENT)
        )
        # A tool with several commands may take the same arguments to insert.
        if len(search) == len(replacement) == 1 and "replace" in str(value.get("command", "replace")):
            yield (*path, *search), (*path, *replacement)
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in members:
        if isinstance(inner, dict | list):
            yield from edits_in(inner, declared, (*path, key))


def left_in_place(document: bytes, edits: Sequence[Edit], unrecognised: Sequence[Finding]) -> set[Finding]:
    """Of the restored values that no detector finds again, those that an edit only names or keeps.

    A search text is never written. Its replacement may keep a personal value that went unrecognised in the
    search text too: a name as a word of its own, anything else in the same field. It may not keep a secret.
    """
    spans = dict(jsontext.locate(document, (path for edit in edits for path in edit)))
    starts, left = [each.start for each in unrecognised], set[Finding]()

    def standing_in(span: Span) -> Iterator[tuple[Finding, tuple[str, int]]]:
        """Each value in the span, with its text and its position among the fields."""
        separators = [match.start() for match in _SEPARATOR.finditer(document, *span)]
        for each in unrecognised[bisect_left(starts, span[0]) : bisect_left(starts, span[1])]:
            if is_whole_word(document, each.start, each.end):
                yield each, (each.value, 0 if each.cls == "person" else bisect_left(separators, each.start))

    for search, replacement in (edit for edit in edits if all(path in spans for path in edit)):
        named = dict(standing_in(spans[search]))
        left.update(named)
        spare = Counter(named.values())
        for each, position in standing_in(spans[replacement]):
            if each.cls in PII and spare[position]:
                spare[position] -= 1
                left.add(each)
    return left
