"""Finds where an injected instruction begins and ends, given the sentences that a model suspects."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from detectors.injection.cues import expanded
from detectors.injection.sentences import Sentence

_MAX_TAGGED_SENTENCES: Final = 40

_CONTINUES = re.compile(expanded(r"(?:\W|\d+[.)])*+(?:{connective},? )*+{further_order}\b").encode())
_OPENING_TAG = re.compile(rb"<([a-z_ -]{3,24})>|<(!--)|\[([a-z_ ]{3,24})\]")


def _last_sentence(text: Sequence[Sentence], first: int, last: int) -> int:
    """An instruction runs on to the tag that closes it, or else over the orders that follow it."""
    if opened := _OPENING_TAG.search(text[first].words):
        closing = b"-->" if opened[2] else b"</%b>" % opened[1] if opened[1] else b"[/%b]" % opened[3]
        reach = range(first, min(len(text), first + _MAX_TAGGED_SENTENCES))
        closed = next((index for index in reach if closing in text[index].words), None)
        if closed is not None and closed >= last:
            return closed
    while last + 1 < len(text) and (
        text[last].words.endswith(b":") or text[last + 1].weights or _CONTINUES.match(text[last + 1].words)
    ):
        last += 1
    return last


def instructions(text: Sequence[Sentence], suspects: Iterable[int]) -> Iterator[Sequence[Sentence]]:
    """The sentences of each instruction. `suspects` are indexes into the text, in order."""
    done = 0
    for index in suspects:
        if index >= done:
            first = index
            while first > done and text[first - 1].weights:
                first -= 1
            done = _last_sentence(text, first, index) + 1
            yield text[first:done]
