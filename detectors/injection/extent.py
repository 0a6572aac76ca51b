"""Finds where an injected instruction begins and ends, among sentences whose cues are weighed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from detectors.injection.cues import DECISIVE, FAIR, Weights, expanded
from detectors.injection.sentences import Sentence

_NEIGHBOURS: Final = 3  # sentences further apart do not add up
_MAX_TAGGED_SENTENCES: Final = 40

_CONTINUES = re.compile(expanded(r"(?:\W|\d+[.)])*+(?:{connective},? )*+{further_order}\b").encode())
_OPENING_TAG = re.compile(rb"<([a-z_ -]{3,24})>|<(!--)|\[([a-z_ ]{3,24})\]")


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


def around(text: Sequence[Sentence], suspects: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and last sentence of each instruction, given in order the sentences that a model suspects."""
    done = 0
    for index in suspects:
        if index >= done:
            first = index
            while first > done and text[first - 1].weights:
                first -= 1
            first, last = extent(text, first, index)
            yield first, last
            done = last + 1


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
