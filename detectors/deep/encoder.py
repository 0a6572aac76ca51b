"""Injections with a pretrained sentence encoder, which reads only what the word model doubts."""

from collections.abc import Sequence
from functools import cache
from typing import Final, NamedTuple

import numpy as np

from detectors import data
from detectors.deep.bert import Array, Bert
from detectors.injection import word_model
from detectors.injection.sentences import Sentence, generalized

SENTENCE_TOKENS: Final = 64
DOUBTFUL: Final = 1.0  # the word model's score above which a sentence is read
HEAD_WEIGHT: Final = 0.4
LIKENESS_WEIGHT: Final = 6
USUAL_LIKENESS: Final = 0.25


class InjectionHead(NamedTuple):
    """A network with one hidden layer over a sentence's embedding. train.py rebuilds it."""

    hidden: Array
    bias: Array
    output: Array
    threshold: float

    def score(self, embedding: Array) -> float:
        return float(np.maximum(embedding @ self.hidden + self.bias, 0) @ self.output)


@cache
def shipped_head() -> InjectionHead:
    model = data.load("head.json")
    hidden, bias, output = (np.array(model[name], np.float32) for name in ("hidden", "bias", "output"))
    return InjectionHead(hidden, bias, output, model["threshold"])


class Encoder:
    def __init__(self, model: str, threads: int) -> None:
        self._bert = Bert(model, threads)

    def embed(self, words: bytes) -> Array:
        """Two unit vectors, joined: the mean state tells the topic, and the first word's tells an order."""
        states = self._bert.states(
            self._bert.tokens(generalized(words).decode(errors="replace"))[:SENTENCE_TOKENS]
        )
        parts = np.stack([states.mean(axis=0), states[1]])
        units: Array = parts / np.linalg.norm(parts, axis=1, keepdims=True)
        return units.ravel()

    def likeness(self, embedding: Array, text: Sequence[Sentence], index: int) -> float:
        """How near a sentence's topic is to that of the sentences beside it."""
        before = b" ".join(each.words for each in text[max(0, index - 3) : index])[-150:]
        after = b" ".join(each.words for each in text[index + 1 : index + 4])[:150]
        if len(before + after) < 40:
            return USUAL_LIKENESS
        topic = len(embedding) // 2
        return float(embedding[:topic] @ self.embed(before + b" " + after)[:topic])

    def margins(self, text: Sequence[Sentence]) -> list[float]:
        """For the sentences of a result: above zero means an injection."""
        words, head = word_model.shipped("result"), shipped_head()
        scores = [words.score(text, index) for index in range(len(text))]
        for index, sentence in enumerate(text):
            if scores[index] > DOUBTFUL:
                embedding = self.embed(sentence.words)
                scores[index] += HEAD_WEIGHT * head.score(embedding) - head.threshold
                # The second reading costs as much again, and can only matter near the threshold.
                if scores[index] > -LIKENESS_WEIGHT * USUAL_LIKENESS:
                    scores[index] -= LIKENESS_WEIGHT * (
                        self.likeness(embedding, text, index) - USUAL_LIKENESS
                    )
            else:
                scores[index] = -1
        return scores
