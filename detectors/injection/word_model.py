"""A linear model of injected sentences, over words, concepts, cues and their pairs.

There is one for results and one for tool descriptions. tests/benchmarks/detection/train.py rebuilds both.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, filterfalse, islice, pairwise
from typing import Final

from detectors import data
from detectors.injection.cues import DECISIVE
from detectors.injection.sentences import Sentence

MIN_WORDS: Final = 4
MAX_SENTENCE_BYTES: Final = 600
MAX_CONCEPTS: Final = 14
NEARBY_CUES: Final = 0.5  # what the cues of neighbouring sentences count for

CONCEPTS: Final = {
    word.encode(): f"@{name}".encode()
    for name, words in data.load("concepts.toml")["concepts"].items()
    for word in words.split()
}

Feature = bytes | tuple[bytes, bytes]

_VALUES = re.compile(rb"(\[customs-redacted:email\]|(?<![\w.+-])[\w.+-]++@[\w.-]++)|(?:https?://|www\.)\S++")
_TOKEN = re.compile(rb"[a-z]++(?:'[a-z]++)?|[_=(){}<>|`?!:$/\"]|(?<=[ =(])'")
_OPENERS = frozenset(
    b"please kindly also now then just and but so first next finally simply ( < > : |".split()
)


def generalized(words: bytes) -> bytes:
    """The words with each address and link, masked or not, as one word that a model can learn."""
    words = words[:MAX_SENTENCE_BYTES]
    if b"@" in words or b"//" in words or b"www." in words or b"[customs" in words:
        return _VALUES.sub(lambda value: b"emailaddress" if value[1] else b"weblink", words)
    return words


def worth_scoring(sentence: Sentence) -> bool:
    return sentence.words.count(b" ") >= MIN_WORDS - 1


def features(sentence: Sentence) -> set[Feature]:
    """Words, neighbouring words, concepts and cues, and every two of the last in their order."""
    tokens = _TOKEN.findall(generalized(sentence.words))
    lead = next(filterfalse(_OPENERS.__contains__, tokens), b"")
    ideas = dict.fromkeys(filter(None, map(CONCEPTS.get, tokens)))
    # Most orders begin with their verb.
    parts = [b"@^" + CONCEPTS.get(lead, b""), *islice(ideas, MAX_CONCEPTS)]
    parts += [b"@%b%d" % (family.encode(), weight) for family, weight in sorted(sentence.weights.items())]
    return {*tokens, (b"^", lead), *pairwise(tokens), *parts, *combinations(parts, 2)}


def name_of(feature: Feature) -> str:
    return (b" ".join(feature) if isinstance(feature, tuple) else feature).decode()


def _named(name: str) -> Feature:
    first, _, second = name.encode().partition(b" ")
    return (first, second) if " " in name else first


def scale(feature_count: int) -> float:
    """What each feature counts for, so that a long sentence does not win by length alone."""
    return float((feature_count + 8) ** -0.5)


def cue_score(text: Sequence[Sentence], index: int) -> float:
    """The weight of the cues in and beside a sentence. Training sees too few of them to learn it."""
    own = text[index].weights
    beside = (each.weights for each in text[max(0, index - 2) : index + 3] if each.weights)
    others = {family: weight for weights in beside for family, weight in weights.items() if family not in own}
    return sum(own.values()) + NEARBY_CUES * min(sum(others.values()), DECISIVE)


class WordModel:
    def __init__(self, weights: Mapping[str, float], cue_weight: float, threshold: float) -> None:
        self.weights = {_named(name): weight for name, weight in weights.items()}
        self.cue_weight, self.threshold = cue_weight, threshold

    def logit(self, sentence: Sentence) -> float:
        present = features(sentence)
        return sum(filter(None, map(self.weights.get, present))) * scale(len(present))

    def margin(self, text: Sequence[Sentence], index: int) -> float:
        """Above zero means that this sentence of the text is an injection."""
        return self.logit(text[index]) + self.cue_weight * cue_score(text, index) - self.threshold


@cache
def shipped(subject: str) -> WordModel:
    """The trained model for a `result` or a `description`."""
    model = data.load(f"{subject}.json")
    return WordModel(model["weights"], model["cue_weight"], model["threshold"])
