"""Names and places with a pretrained tagger, which reads only the words that the built-in model doubts."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Final, NamedTuple

import numpy as np

from detectors import name_model
from detectors.decoding import unescape
from detectors.deep.bert import Array, Bert
from detectors.deep.entities import Entity, person
from detectors.names import word_sorts
from detectors.rules.people import THRESHOLD as INLINE_THRESHOLD
from schemas.classes import PERSON_IN_PROSE
from schemas.errors import ConfigError

WINDOW_TOKENS: Final = 128
WORD_TOKENS: Final = 4
WORDS_BEFORE: Final = 4
WORDS_AFTER: Final = 2
# Outside these scores the built-in model decides alone. Between them its score is added to the tagger's odds.
DOUBTFUL: Final = (-2.0, 3.0)
LEAST_ODDS_OF_A_PLACE: Final = 0.4

_WORD = re.compile(r"[^\W_]+|[^\s\"{}\[\]*_]")
_LOWER_CASE_PAIR = re.compile(rb'(?<=[ "])([a-z]{4,12}+)(?= ([a-z]{4,16}+)[ .,!?"\\\\])')
_BEFORE_A_PLACE = re.compile(rb"\b(?:in|at|to|from|near|of) \Z")


class _Doubt(NamedTuple):
    """A run of capitalized words, and the built-in model's scores for them."""

    start: int
    end: int
    scored: list[name_model.Scored]


def _in_lower_case(text: bytes) -> Iterator[Entity]:
    """A given name and a family name that are no ordinary words, as people type them in a chat."""
    sorts = word_sorts()
    for pair in _LOWER_CASE_PAIR.finditer(text):
        first, second = sorts.get(pair[1].decode(), ""), sorts.get(pair[2].decode(), "F")
        if first in ("G", "GF") and second in ("F", "GF"):
            yield Entity("person", PERSON_IN_PROSE, pair.start(), pair.end(2))


class Tagger:
    def __init__(self, model: str, threads: int) -> None:
        self._bert = Bert(model, threads)
        labels = self._bert.config.get("id2label", {})
        kinds = [labels[str(index)].rpartition("-")[2][:3] for index in range(len(labels))]
        if "PER" not in kinds or not self._bert.head:
            raise ConfigError(f"deep.names_model: {model} is not a token classifier with a PER label")
        # Sums the chances of a class's labels, such as B-PER and I-PER.
        self._to_classes = np.array([[kind == "PER", kind == "LOC"] for kind in kinds], np.float32)

    def odds(self, phrases: Sequence[Sequence[str]]) -> Iterator[Array]:
        """For each phrase, the log odds that each word is a person and a place. Several are read at once."""
        window: list[list[list[int]]] = []
        for number, phrase in enumerate(phrases, 1):
            window.append([self._bert.tokens(word)[:WORD_TOKENS] or [0] for word in (*phrase, ".")])
            words = [word for each in window for word in each]
            firsts = list(accumulate(map(len, words), initial=1))
            if firsts.pop() > WINDOW_TOKENS or number == len(phrases):
                states, head = self._bert.states([token for word in words for token in word]), self._bert.head
                weights = np.exp(states[firsts] @ head["classifier.weight"].T + head["classifier.bias"])
                chances = (weights / weights.sum(axis=1, keepdims=True) @ self._to_classes).clip(
                    1e-3, 1 - 1e-3
                )
                yield from np.split(np.log(chances / (1 - chances)), list(accumulate(map(len, window)))[:-1])
                window = []

    def find(self, text: bytes, runs: Sequence[name_model.Span]) -> list[Entity]:
        """The names and places among these runs of capitalized words."""
        found: list[Entity] = []
        doubts: dict[bytes, list[_Doubt]] = {}  # a run that recurs is read once
        model = name_model.shipped()
        for start, end in runs:
            run = text[start:end]
            scored = model.scores(text, start, end)
            best = max((score for _, _, score in scored), default=-np.inf)
            sort = model.sort_of(run.decode(errors="replace"))
            placed = _BEFORE_A_PLACE.search(text, max(0, start - 6), start)
            sure = best > (
                INLINE_THRESHOLD if b" " in run else DOUBTFUL[1]
            )  # the inline tier has masked those
            if sure and (name := name_model.name_among(scored, 0)):
                found += person(text, name)
            elif sort == "P" and best < 0:
                found.append(Entity("location", "location.model", start, end))
            elif best > DOUBTFUL[0] or (placed and scored and "C" not in sort and not run.isupper()):
                doubts.setdefault(run, []).append(_Doubt(start, end, scored))
        found += _in_lower_case(text)
        return found + list(self._settled(text, list(doubts.values())))

    def _settled(self, text: bytes, doubts: list[list[_Doubt]]) -> Iterator[Entity]:
        def words(start: int, end: int) -> list[str]:
            return _WORD.findall(unescape(text[max(0, start) : end]))

        parts = [
            (words(start - 64, start)[-WORDS_BEFORE:], words(start, end), words(end, end + 48)[:WORDS_AFTER])
            for (start, end, _), *_ in doubts
        ]
        read = self.odds([[*before, *run, *after] for before, run, after in parts])
        for same, (before, run, _), odds in zip(doubts, parts, read, strict=True):
            as_person, as_place = odds[len(before) : len(before) + len(run)].max(axis=0).tolist()
            for start, end, scored in same:
                joined = [(first, last, score + as_person) for first, last, score in scored]
                if as_place > LEAST_ODDS_OF_A_PLACE:
                    yield Entity("location", "location.model", start, end)
                elif name := name_model.name_among(joined, 0):
                    yield from person(text, name)
