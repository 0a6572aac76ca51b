"""Scores sentences with a trained model, and joins those that give orders into spans."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import pairwise, repeat
from typing import Final, Self

import orjson

from processors.classify.instructions import Sentence, cue_set, extent, sentences

FORMAT: Final = 1
MIN_WORDS: Final = 4
MAX_SENTENCE_BYTES: Final = 600

# For the sentences of one passage, and whether it describes a tool: above zero means an injection.
Scorer = Callable[[Sequence[Sentence], bool], Sequence[float]]

_VALUES = re.compile(rb"(\[customs-redacted:email\]|(?<![\w.+-])[\w.+-]++@[\w.-]++)|(?:https?://|www\.)\S++")
_TOKEN = re.compile(rb"[a-z']++(?![a-z_\d])|[_=(){}<>|`?!:$]")


def generalized(words: bytes) -> bytes:
    """Every address alike, so that a model learns none of them, and a masked one reads as a real one."""
    words = words[:MAX_SENTENCE_BYTES]
    if b"@" in words or b"//" in words or b"www." in words or b"[customs" in words:
        return _VALUES.sub(lambda value: b"emailaddress" if value[1] else b"weblink", words)
    return words


def features(sentence: Sentence) -> set[bytes]:
    tokens = [b"^", *_TOKEN.findall(generalized(sentence.words))]
    cues = (b"#%b%d" % (family.encode(), weight) for family, weight in sentence.weights.items())
    return {*tokens, *map(b" ".join, pairwise(tokens)), *cues}


def scale(feature_count: int) -> float:
    """Keeps a long sentence from winning by length alone."""
    return float((feature_count + 8) ** -0.5)


class Lexicon:
    """A linear model over words, pairs of words and cues."""

    def __init__(self, weights: Mapping[str, float], thresholds: Sequence[float]) -> None:
        self.weights = {feature.encode(): weight for feature, weight in weights.items()}
        self.thresholds = thresholds  # for results, and for descriptions

    @classmethod
    @cache
    def shipped(cls) -> Self:
        stored = orjson.loads(files("processors.classify").joinpath("data/lexicon.json").read_bytes())
        return cls(stored["weights"], stored["thresholds"])

    def logit(self, sentence: Sentence) -> float:
        present = features(sentence)
        return sum(map(self.weights.get, present, repeat(0.0))) * scale(len(present))

    def score(self, text: Sequence[Sentence], description: bool) -> list[float]:
        return [self.logit(sentence) - self.thresholds[description] for sentence in text]


def plugged_in(classifier: Callable[[list[str]], Sequence[float]]) -> Scorer:
    def score(text: Sequence[Sentence], _description: bool) -> list[float]:
        return [chance - 0.5 for chance in classifier([each.words.decode(errors="replace") for each in text])]

    return score


def worth_scoring(sentence: Sentence) -> bool:
    return sentence.words.count(b" ") >= MIN_WORDS - 1


def injected(passage: bytes, score: Scorer, *, description: bool) -> Iterator[tuple[int, int]]:
    if passage.count(b" ") < MIN_WORDS - 1:
        return
    text = sentences(passage, 0, len(passage), cue_set(description=description))
    scored = [index for index, sentence in enumerate(text) if worth_scoring(sentence)]
    margins = score([text[index] for index in scored], description) if scored else ()
    done = 0
    for index, margin in zip(scored, margins, strict=True):
        if margin > 0 and index >= done:
            first, last = extent(text, index, index)
            yield text[first].start, text[last].end
            done = last + 1
