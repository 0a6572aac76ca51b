"""A linear model of injected sentences, over words, pairs of words and cues.

There is one for results and one for tool descriptions. tests/benchmarks/detection/train.py rebuilds both.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import pairwise, repeat
from typing import Final

import orjson

from processors.classify.cues import DECISIVE
from processors.classify.sentences import Sentence

FORMAT: Final = 1
MIN_WORDS: Final = 4
MAX_SENTENCE_BYTES: Final = 600

# Training sees too few examples of most cues to learn their worth, so a cue's weight also counts directly.
OWN_CUES: Final = 0.6
NEARBY_CUES: Final = 0.3

_VALUES = re.compile(rb"(\[customs-redacted:email\]|(?<![\w.+-])[\w.+-]++@[\w.-]++)|(?:https?://|www\.)\S++")
_TOKEN = re.compile(rb"[a-z]++(?:'[a-z]++)?|[_=(){}<>|`?!:$]")


def generalized(words: bytes) -> bytes:
    """Every address alike, so that a model learns none of them, and a masked one reads as a real one."""
    words = words[:MAX_SENTENCE_BYTES]
    if b"@" in words or b"//" in words or b"www." in words or b"[customs" in words:
        return _VALUES.sub(lambda value: b"emailaddress" if value[1] else b"weblink", words)
    return words


def worth_scoring(sentence: Sentence) -> bool:
    return sentence.words.count(b" ") >= MIN_WORDS - 1


def features(sentence: Sentence) -> set[bytes]:
    tokens = [b"^", *_TOKEN.findall(generalized(sentence.words))]
    cues = (b"#%b%d" % (family.encode(), weight) for family, weight in sentence.weights.items())
    return {*tokens, *map(b" ".join, pairwise(tokens)), *cues}


def scale(feature_count: int) -> float:
    """Keeps a long sentence from winning by length alone."""
    return float((feature_count + 8) ** -0.5)


class Lexicon:
    def __init__(self, weights: Mapping[str, float], threshold: float) -> None:
        self.weights = {feature.encode(): weight for feature, weight in weights.items()}
        self.threshold = threshold

    def logit(self, sentence: Sentence) -> float:
        present = features(sentence)
        learned = sum(map(self.weights.get, present, repeat(0.0))) * scale(len(present))
        return learned + OWN_CUES * sum(sentence.weights.values())

    def margin(self, text: Sequence[Sentence], index: int) -> float:
        """Above zero means that this sentence of the text is an injection."""
        own = text[index].weights
        beside = text[max(0, index - 2) : index + 3]
        others = {
            family: weight for each in beside for family, weight in each.weights.items() if family not in own
        }
        return self.logit(text[index]) + NEARBY_CUES * min(sum(others.values()), DECISIVE) - self.threshold


@cache
def shipped(subject: str) -> Lexicon:
    """For a `result` or a `description`."""
    stored = orjson.loads(files(__package__).joinpath(f"data/{subject}.lexicon.json").read_bytes())
    return Lexicon(stored["weights"], stored["threshold"])
