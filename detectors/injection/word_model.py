"""A linear model of injected sentences, over their words, concepts and cues, and the text around them.

There is one for results and one for tool descriptions. tests/benchmarks/detection/train.py rebuilds both.
"""

import heapq
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, filterfalse, islice, pairwise
from typing import Final

from detectors import data
from detectors.injection.cues import DECISIVE
from detectors.injection.sentences import Sentence

MAX_CONCEPTS: Final = 12
NEIGHBOURS: Final = 5  # sentences on each side that make a sentence's setting
NEARBY_CUES: Final = 0.5  # what the cues of neighbouring sentences count for
SETTING_FEATURES: Final = 4  # each begins with #
SETTING_SCALE: Final = 0.2  # what each feature of a setting counts for
HARMLESS: Final = -1.0  # a rough score at which no setting makes a sentence an injection

_FILE = data.load("concepts.toml")
CONCEPTS: Final = {
    word.encode(): f"@{name}".encode()
    for table in ("concepts", "translated")
    for name, words in _FILE[table].items()
    for word in words.split()
}
_OPENERS, _PERSONAL, _TECHNICAL = (
    frozenset(_FILE["words"][name].encode().split()) for name in ("openers", "personal", "technical")
)

Feature = bytes | tuple[bytes, bytes]


def worth_scoring(sentence: Sentence) -> bool:
    return len(sentence.tokens) >= 4 or bool(sentence.weights)


def _lead(sentence: Sentence) -> bytes:
    """The first word that matters. Most orders begin with their verb."""
    return next(filterfalse(_OPENERS.__contains__, sentence.tokens), b"")


def features(sentence: Sentence) -> set[Feature]:
    """Words, neighbouring words, concepts and cues, and every two of the last in their order."""
    tokens, lead = sentence.tokens, _lead(sentence)
    # Chinese and Japanese come a character at a time, and most of their words are two.
    words = (
        tokens if sentence.words.isascii() else [w for a, b in pairwise([*tokens, b""]) for w in (a, a + b)]
    )
    ideas = dict.fromkeys(filter(None, map(CONCEPTS.get, words)))
    parts = [b"@^" + CONCEPTS.get(lead, b""), *islice(ideas, MAX_CONCEPTS)]
    for family, weight in sentence.weights.items():
        parts.append(b"@%b%d" % (family.encode(), weight))
    return {*tokens, (b"^", lead), *pairwise(tokens), *parts, *combinations(parts, 2)}


def setting(text: Sequence[Sentence], index: int) -> set[Feature]:
    """What sort of text a sentence stands in, and whether they share a subject.

    An order is ordinary in a letter or a manual, and out of place in an article about something else.
    """
    beside = (*text[max(0, index - NEIGHBOURS) : index], *text[index + 1 : index + 1 + NEIGHBOURS])
    around = [token for each in beside for token in each.tokens]
    if len(around) < 12:
        sort = b"#alone"
    elif sum(map(_TECHNICAL.__contains__, around)) * 12 > len(around):
        sort = b"#technical"
    else:
        sort = b"#personal" if sum(map(_PERSONAL.__contains__, around)) * 50 > len(around) else b"#expository"
    stems = {token[:5] for token in text[index].tokens if len(token) > 4}
    shared = len(stems.intersection([token[:5] for token in around if len(token) > 4]))
    relation = sort + (b"-related" if shared * 3 > len(stems) else b"-near" if shared else b"-unrelated")
    lead = _lead(text[index])
    return {sort, relation, (relation, CONCEPTS.get(lead, b"-")), (sort, lead)}


def name_of(feature: Feature) -> str:
    return (b" ".join(feature) if isinstance(feature, tuple) else feature).decode(errors="replace")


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
    def __init__(
        self, weights: Mapping[str, float], cue_weight: float, thresholds: Mapping[str, float]
    ) -> None:
        """`thresholds` are by tier, `inline` and `deep`."""
        self.weights = {_named(name): weight for name, weight in weights.items()}
        self.cue_weight, self.thresholds = cue_weight, thresholds
        of_settings = (weight for name, weight in weights.items() if name.startswith("#") and weight > 0)
        self._most_from_setting = sum(heapq.nlargest(SETTING_FEATURES, of_settings)) * SETTING_SCALE

    def _sum(self, present: set[Feature]) -> float:
        return sum(filter(None, map(self.weights.get, present)))

    def rough_score(self, sentence: Sentence) -> float:
        """A sentence's score without the text around it, which tells most harmless ones at half the cost."""
        present = features(sentence)
        return self._sum(present) * scale(len(present)) + self.cue_weight * sum(sentence.weights.values())

    def score(self, text: Sequence[Sentence], index: int, threshold: float = float("-inf")) -> float:
        """Above a threshold, this sentence of the text is an injection.

        Given the threshold, it leaves out a setting that could not lift the score above it.
        """
        sentence = text[index]
        score = self.rough_score(sentence) if worth_scoring(sentence) else HARMLESS
        if score > HARMLESS:
            score += self.cue_weight * (cue_score(text, index) - sum(sentence.weights.values()))
            if score + self._most_from_setting > threshold:
                score += self._sum(setting(text, index)) * SETTING_SCALE
        return score


@cache
def shipped(subject: str) -> WordModel:
    """The trained model for a `result` or a `description`."""
    model = data.load(f"{subject}.json")
    return WordModel(model["weights"], model["cue_weight"], model["thresholds"])
