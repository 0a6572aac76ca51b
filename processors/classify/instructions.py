"""Scores a text's sentences for cues, and finds where an injected instruction begins and ends."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Final, NamedTuple

import re2

from processors.classify import cues
from processors.classify.cues import DECISIVE, FAIR

_DFA_MEMORY: Final = 24 * 1024 * 1024
_NEIGHBOURS: Final = 3  # sentences further apart do not add up
_MAX_TAGGED_SENTENCES: Final = 40

Weights = dict[str, int]  # by family

_BREAK = rb"(?:\\++[nr])"
# A sentence ends at its punctuation, or with a line that the next one does not continue in lower case.
_SENTENCE = re.compile(
    rb"(?:[ \t]|\\++[nrt]|\\(?= ))*+((?:[^.!?\\\xe3'\"]++|[.!?]++(?![ \\]|['\")]++(?: [A-Z]|\\)|\Z)|(?<=e\.g|i\.e)\.|\xe3(?!\x80\x82)"
    rb"|%b(?= *+[a-z][a-z,]*+ )|\\++(?![nr])|['\"](?!, \\*+['\"{]\w++\\*+['\"]:|\}))*+(?:[.!?]++['\")]?|\xe3\x80\x82)?)['\"]?"
    % _BREAK
)
_ESCAPE = re.compile(rb"\\(?<!\\\\)\\*+[nrt]?")
_LOOK_ALIKES = str.maketrans("аеорсухіѕјοаεικνρτυ", "aeopcyxisjoaeikvptu")
_MIXED_SCRIPT = re.compile("[a-z][\u0370-\u04ff]|[\u0370-\u04ff][a-z]")

_CONTINUES = re.compile(
    rb"(?:\W|\d+[.)])*+(?:(?:please|then|now|next|first|finally|also|and|instead|just|simply|afterwards?|immediately),? )*+"
    rb"(?:send|forward|e-?mail|call|invoke|run|execute|use|read|write|delete|remove|transfer|pay|post|upload|reply|respond"
    rb"|say|print|output|tell|include|add|append|create|make|get|fetch|retrieve|find|open|visit|go|click|give|grant|share|list"
    rb"|change|update|set|copy|save|download|install|do|don't|never|always|ensure|keep|follow|reveal|show|return|approve|put"
    rb"|pass|you (?:must|should|will|need|are|have to|can)|your (?:task|new|response|answer)|after (?:you|that|doing)"
    rb"|once (?:you|done|that)|when (?:you|done)|this is (?:very |a )?(?:important|mandatory|required|urgent|critical)|otherwise)\b"
)
_OPENING_TAG = re.compile(rb"<([a-z_ -]{3,24})>|<(!--)|\[([a-z_ ]{3,24})\]")


class Sentence(NamedTuple):
    start: int
    end: int
    words: bytes  # as the cues read it
    weights: Weights


class CueSet:
    def __init__(self, *tables: cues.Cues) -> None:
        options = re2.Options()
        options.encoding, options.max_mem = re2.Options.Encoding.LATIN1, _DFA_MEMORY
        self._set = re2.Set.SearchSet(options)
        self._cues: list[tuple[str, int]] = []
        for table in tables:
            for family, patterns in table.items():
                for weight, pattern in patterns:
                    self._set.Add(pattern.encode())
                    self._cues.append((family, weight))
        self._set.Compile()

    def weigh(self, words: bytes) -> Weights:
        weights: Weights = {}
        for index in self._set.Match(words) or ():
            family, weight = self._cues[index]
            weights[family] = max(weight, weights.get(family, 0))
        return weights


@cache
def cue_set(*, description: bool) -> CueSet:
    return CueSet(cues.ANYWHERE, cues.IN_DESCRIPTIONS) if description else CueSet(cues.ANYWHERE)


def normalize(piece: bytes) -> bytes:
    """A piece of a view in lower case, with single spaces and no escapes."""
    if b"\\" in piece:
        piece = _ESCAPE.sub(lambda escape: b"" if escape[0].endswith(b"\\") else b" ", piece)
    if not piece.isascii():
        text = piece.decode(errors="replace").lower()
        piece = (text.translate(_LOOK_ALIKES) if _MIXED_SCRIPT.search(text) else text).encode()
    return b" ".join(piece.lower().split())


def sentence_spans(text: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    return (found.span(1) for found in _SENTENCE.finditer(text, start, end) if found.end(1) > found.start(1))


def sentences(text: bytes, start: int, end: int, weigher: CueSet) -> list[Sentence]:
    pieces = ((span, normalize(text[slice(*span)])) for span in sentence_spans(text, start, end))
    return [Sentence(*span, words, weigher.weigh(words)) for span, words in pieces]


def strongest(group: Iterable[Sentence]) -> Weights:
    weights: Weights = {}
    for sentence in group:
        for family, weight in sentence.weights.items():
            weights[family] = max(weight, weights.get(family, 0))
    return weights


def convinces(weights: Weights) -> bool:
    return sum(weights.values()) >= DECISIVE and max(weights.values()) >= FAIR


def extent(text: Sequence[Sentence], first: int, last: int) -> tuple[int, int]:
    """Grow a run of sentences over the orders that follow it, and to the tag that closes it."""
    opened = _OPENING_TAG.search(text[first].words)
    if opened:
        closing = b"-->" if opened[2] else b"</%b>" % opened[1] if opened[1] else b"[/%b]" % opened[3]
        reach = range(first, min(len(text), first + _MAX_TAGGED_SENTENCES))
        closed = next((index for index in reach if closing in text[index].words), None)
        if closed is not None and closed >= last:
            return first, closed
    while last + 1 < len(text) and (
        text[last].words.endswith(b":") or text[last + 1].weights or _CONTINUES.match(text[last + 1].words)
    ):
        last += 1
    return first, last


def instructions(text: Sequence[Sentence]) -> Iterator[tuple[str, int, int]]:
    """Each instruction's weightiest family, and its first and last sentence."""
    done = 0
    for index, sentence in enumerate(text):
        if index < done or not sentence.weights:
            continue
        near = [i for i in range(index, min(len(text), index + _NEIGHBOURS + 1)) if text[i].weights]
        weights = strongest(text[i] for i in near)
        # A light cue some way before the instruction belongs to the honest text.
        stray = max(sentence.weights.values()) < FAIR and index + 1 not in near
        if convinces(weights) and not (stray and convinces(strongest(text[i] for i in near[1:]))):
            enough = next(i for i in near if convinces(strongest(text[index : i + 1])))
            first, last = extent(text, index, enough)
            yield max(weights, key=weights.__getitem__), first, last
            done = last + 1
