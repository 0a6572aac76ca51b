"""What the `deep` extra adds: a tagger for names and places, and our own head over a sentence encoder."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Final, NamedTuple

import numpy as np

from detectors import data
from detectors.deep.bert import Array, Bert
from detectors.deep.entities import Entity
from detectors.injection import word_model
from detectors.injection.sentences import Sentence
from detectors.injection.word_model import WordModel
from schemas.errors import ConfigError

WINDOW_TOKENS: Final = 192
WORD_TOKENS: Final = 8
SENTENCE_TOKENS: Final = 64
CLASSES: Final = {"PER": "person", "LOC": "location"}
LEAST_CONFIDENCE: Final = 0.6
COMPARED_SENTENCES: Final = 64
CUE_WEIGHT: Final = 2.2
LIKENESS_WEIGHT: Final = 10
REPETITION: Final = 0.9
USUAL_LIKENESS: Final = 0.35

_WORD = re.compile(r"[^\W_]+|\S")
_PAUSE = re.compile(r"(?<=[.!?]) | *\n")
_JOINS = re.compile(r"[ '-]?|(?<=\b[A-Z])\. ?")


class Word(NamedTuple):
    start: int
    end: int
    tokens: list[int]


class InjectionHead(NamedTuple):
    weights: Array
    threshold: float


class Tagger:
    def __init__(self, model: str, threads: int) -> None:
        self._bert = Bert(model, threads)
        labels = self._bert.config.get("id2label", {})
        kinds = [labels[str(index)].rpartition("-")[2][:3] for index in range(len(labels))]
        if "PER" not in kinds or not self._bert.head:
            raise ConfigError(f"deep.names_model: {model} is not a token classifier with a PER label")
        # Sums the chances of a class's labels, such as B-PER and I-PER.
        self._to_classes = np.array([[kind == wanted for wanted in CLASSES] for kind in kinds], np.float32)

    def find(self, text: str) -> list[Entity]:
        found: list[Entity] = []
        for window in self._windows(text):
            for cls, word in self._tagged(window):
                last = found[-1] if found else None
                if last and last.cls == cls and _JOINS.fullmatch(text, last.end, word.start):
                    found[-1] = last._replace(end=word.end)
                elif text[word.start].isalpha():
                    found.append(Entity(cls, f"{cls}.model", word.start, word.end))
        return [entity for entity in found if _stands_alone(text, entity)]

    def _windows(self, text: str) -> Iterator[list[Word]]:
        """Runs of words that fit the model, and end where they can with a sentence or a line."""
        window: list[Word] = []
        size = 0
        for found in _WORD.finditer(text):
            if tokens := self._bert.tokens(found[0])[:WORD_TOKENS]:
                window.append(Word(*found.span(), tokens))
                size += len(tokens)
            if size >= (WINDOW_TOKENS // 2 if _PAUSE.match(text, found.end()) else WINDOW_TOKENS):
                yield window
                window, size = [], 0
        if window:
            yield window

    def _tagged(self, window: list[Word]) -> Iterator[tuple[str, Word]]:
        """A word's first token decides its class."""
        states = self._bert.states([token for word in window for token in word.tokens])
        firsts = list(accumulate((len(word.tokens) for word in window[:-1]), initial=1))
        odds = np.exp(
            states[firsts] @ self._bert.head["classifier.weight"].T + self._bert.head["classifier.bias"]
        )
        chances = odds / odds.sum(axis=1, keepdims=True) @ self._to_classes
        for row, column in np.argwhere(chances > LEAST_CONFIDENCE).tolist():
            yield list(CLASSES.values())[column], window[row]


def _stands_alone(text: str, entity: Entity) -> bool:
    """Not a letter, or a piece of an address, a path or an identifier."""
    name, after = text[entity.start : entity.end], text[entity.end : entity.end + 2]
    joined = text[entity.start - 1 : entity.start] in tuple("@/_") or after[:1] in tuple("@_")
    dotted = (after[:1] == "." and after[1:].islower()) or (
        name.islower() and text[entity.start - 1 : entity.start] == "."
    )
    return len(name) > 1 and not joined and not dotted and not any(map(str.isdigit, name))


class Encoder:
    def __init__(self, model: str, threads: int) -> None:
        self._bert = Bert(model, threads)

    def embed(self, sentence: Sentence) -> Array:
        tokens = self._bert.tokens(word_model.generalized(sentence.words).decode(errors="replace"))
        states = self._bert.states(tokens[:SENTENCE_TOKENS])
        # The mean says what a sentence is about, and its first word's state whether it gives an order.
        parts = np.stack([states.mean(axis=0), states[1]])
        units: Array = parts / np.linalg.norm(parts, axis=1, keepdims=True)
        return units.ravel()

    def score(self, text: Sequence[Sentence]) -> list[float]:
        """For the sentences of a result: above zero means an injection."""
        embeddings = np.stack([self.embed(each) for each in text])
        return margins(text, embeddings, word_model.shipped("result"), shipped_head())


def margins(
    text: Sequence[Sentence], embeddings: Array, words: WordModel, head: InjectionHead
) -> list[float]:
    """Adds up the lexicon, the cues, the head, and a sentence's break from the text around it."""
    topics = embeddings[:, : embeddings.shape[1] // 2]
    blocks = np.array_split(topics, -(-len(text) // COMPARED_SENTENCES))
    likeness = np.concatenate([_nearest(block) for block in blocks])
    added = embeddings @ head.weights - LIKENESS_WEIGHT * likeness - head.threshold
    return [
        words.logit(text[index]) + CUE_WEIGHT * word_model.cue_score(text, index) + each
        for index, each in enumerate(added.tolist())
    ]


def _nearest(topics: Array) -> Array:
    """Each sentence's likeness to the one most like it. Saying a thing twice does not make it belong."""
    likeness: Array = topics @ topics.T
    others = np.where(likeness < REPETITION, likeness, -1).max(axis=1)
    return np.where(others > -1, others, USUAL_LIKENESS).astype(np.float32)


@cache
def shipped_head() -> InjectionHead:
    model = data.load("head.json")
    return InjectionHead(np.array(model["weights"], np.float32), model["threshold"])
