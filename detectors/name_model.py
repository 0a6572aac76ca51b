"""Finds names in free text, with a linear model that scores each word of a run of capitalized words.

It knows given names, family names, places and ordinary words by list, and has learned what stands around a
name. tests/benchmarks/detection/train_names.py rebuilds it.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Final

from detectors import data
from detectors.names import NOT_PEOPLE, PARTICLES, TITLES, listed_form, word_sorts
from detectors.scan import START

# Latin and Cyrillic letters in UTF-8. Beyond Latin-1, capitals and small letters alternate.
_UPPER = rb"(?:[A-Z]|\xc3[\x80-\x9e]|[\xc4\xc5][\x80-\xbf]|\xd0[\x81-\xaf])"
_LOWER = rb"(?:[a-z]++|\xc3[\x9f-\xbf]|(?:[\xc4\xc5\xc8\xcc\xd1]|\xe1[\xb8-\xbb])[\x80-\xbf]|\xd0[\xb0-\xbf])"
_TITLE = rb"(?:Mrs?|Ms|Dr|Prof|Sra?)\.(?= )"
_AFTER_CAPITAL = rb"%b++(?:-?%b%b++)?+" % (_LOWER, _UPPER, _LOWER)  # also McKay or Jean-Luc
_WORD = rb"(?:%b|%b(?:(?:'%b)?%b|%b++|\.?(?= )))" % (_TITLE, _UPPER, _UPPER, _AFTER_CAPITAL, _UPPER)
_PARTICLE = "|".join(sorted(PARTICLES)).encode()
# Not a piece of a path, an address or an identifier, though a document may be named after a person.
RUN: Final = re.compile(
    START
    + rb"(?<![@.#\x80-\xff])(?<![a-z]-)%b(?: (?:(?:%b) ){0,2}%b){0,7}" % (_WORD, _PARTICLE, _WORD)
    + rb"(?![\w@(\xc3-\xd1]|-[a-z]|\.(?!(?:docx?|pdf|xlsx?|pptx?|txt|csv|jpe?g|png|md|odt|eml|vcf)\b)[a-z])"
)
# Skipping to each capital is five times as quick as trying a run at every byte.
_NEXT_RUN = re.compile(rb"[^A-Z\xc3-\xc5\xd0]*+(?:(%b)|.|\Z)" % RUN.pattern)
# The last token before a run and the last word before that, read backwards, and the two tokens after it.
_BEFORE = re.compile(
    rb"[ *_]*+([nrt](?=\\)|(?:(?![nrt]\\)[a-z\x80-\xff])++|.?)(?:[nrt]\\|[^a-z])*+((?:(?![nrt]\\)[a-z])*+)"
)
_AFTER = re.compile(rb"[ *_\\]*+((?<=\\)[nrt]|[a-z]++|.?)[ *_\\]*+((?<=\\)[nrt]|[a-z]++|.?)")
_ANY_NUMBER = bytes.maketrans(b"123456789", b"0" * 9)
_ORDINARY = frozenset(["C", "C!", "c", "c!", "Cx", "x", "initial", "particle"])
_RECALLED_BYTES: Final = 2000
SURE: Final = 5.0  # the score of a given name and a family name that are nothing else

Span = tuple[int, int]
Scored = tuple[int, int, float]  # a span and its score
Beside = list[str]  # the word and the token before a run, both spelled backwards, and the two tokens after it


class NameModel:
    def __init__(self, sorts: Mapping[str, str], weights: Mapping[str, float]) -> None:
        """`sorts` is as `names.word_sorts` gives it."""
        self.weights = weights
        self._sorts = sorts

    def sort_of(self, word: str) -> str:
        """The lists that hold a word. `?` is none, and `!` marks a word in capitals."""
        form = listed_form(word).rstrip(".")
        if len(form) == 1 or word in PARTICLES:
            return "particle" if word in PARTICLES else "initial"
        if form in TITLES or form in NOT_PEOPLE:
            return "title" if form in TITLES else "C"
        return self._sorts.get(form.partition("-")[0], "?") + "!" * word.isupper()

    def features(
        self, words: list[str], sorts: list[str], beside: Beside
    ) -> tuple[list[str], list[list[str]]]:
        """The features that the words of a run share, and those of each word."""
        label, last, first, then = beside
        label = "" if label in ("txet", "tnetnoc") else label  # the protocol's own keys say nothing
        forms, sorts = [last, *map(str.lower, words), first], ["[", *sorts, "]"]
        shared = [
            f"b {last}",
            f"bb {label}",
            f"a {first}",
            f"a {first} {then}",
            f"z {forms[-2]}",
            f"zs {sorts[-2]}",
        ]
        shared += () if NOT_PEOPLE.isdisjoint(forms[2:-1]) else ("organization",)
        each = []
        for index in range(len(words)):
            left, own, right = sorts[index : index + 3]
            previous, word, following = forms[index : index + 3]
            by_sort = [own, f"{left} {own}", f"{own} {right}", f"{left} {own} {right}", f"{own} b {previous}"]
            each.append([*by_sort, f"w {word}", f"e {word[-3:]}", f"l {previous}", f"r {following}"])
        return shared, each

    def scores(self, text: bytes, start: int, end: int) -> list[Scored]:
        """The words of a run that may be a name, with scores that are above zero if they are."""
        words = text[start:end].decode(errors="replace").split(" ")
        sorts = list(map(self.sort_of, words))
        if _ORDINARY.issuperset(sorts) or ("C" in sorts[1:] and all("C" in sort for sort in sorts)):
            return []
        if len(words) == 2 and sorts[0] in ("G", "GF") and sorts[1] in ("F", "GF"):
            return [(start, end, SURE)]
        shared, each = self.features(words, sorts, tokens_beside(text, start, end))
        scored, weight = [], self.weights.get
        base = sum(filter(None, map(weight, shared)), self.weights[""])
        for word, features in zip(text[start:end].split(b" "), each, strict=True):
            if features[0] not in ("title", "C"):
                scored.append((start, start + len(word), sum(filter(None, map(weight, features)), base)))
            start += len(word) + 1
        return scored


def runs(text: bytes, start: int, end: int) -> list[Span]:
    """Each run of capitalized words in this part of the text."""
    return [found.span(1) for found in _NEXT_RUN.finditer(text, start, end) if found.lastindex]


def tokens_beside(text: bytes, start: int, end: int) -> Beside:
    left = _BEFORE.match(text[max(0, start - 24) : start][::-1].lower().translate(_ANY_NUMBER))
    right = _AFTER.match(text[end : end + 16].lower().translate(_ANY_NUMBER))
    found = (left[2], left[1], right[1], right[2]) if left and right else (b"",) * 4
    return b" ".join(found).decode("latin-1").split(" ", 3)


def name_among(scored: list[Scored], threshold: float) -> Span | None:
    """From the first to the last word that may be a name, if the best of them passes the threshold."""
    start = end = 0
    passes = False
    for first, last, score in scored:
        if score > min(threshold, 0) - 1:
            start, end, passes = start or first, last, passes or score > threshold
    return (start, end) if passes and end - start > 1 else None


def mentions(text: bytes, name: Span) -> Iterator[Span]:
    """The name, and where its first or last word soon stands alone. Nothing for a copyright's holder."""
    line = text[max(0, name[0] - 64) : name[0]].rpartition(b"\\")[2]
    if b"opyright" in line or b"(c) " in line or b"\xc2\xa9" in line:
        return  # a notice is published in order to name them, and stands in every tenth source file
    yield name
    words = text[name[0] : name[1]].split(b" ")
    for word in {words[0], words[-1]} if len(words) > 1 else ():
        position = name[1]
        while len(word) > 2 and (start := text.find(word, position, name[1] + _RECALLED_BYTES)) > 0:
            position = start + len(word)
            run = RUN.match(text, start)
            if not run or run.end() > position:
                break  # another name, or the same in full, which has mentions of its own
            if "C" not in word_sorts().get(word.decode(errors="replace").lower(), ""):
                yield start, position


@cache
def shipped() -> NameModel:
    return NameModel(word_sorts(), data.load("names.json")["weights"])
