"""Names and places without a download: the inline tier's model of names, on every capitalized word."""

import re
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from detectors import name_model
from detectors.name_model import Span
from schemas.classes import PERSON_IN_PROSE

THRESHOLD: Final = -0.3  # a missed name costs more than a word masked in the console

_PREPOSITIONS = (b" in ", b" to ", b" at ", b" near ")
_LIVES = re.compile(
    rb"\b(?:liv(?:es?|ed|ing)|resid(?:es?|ed|ing)|born|raised|grew up|based|moved|relocated)(?:%b)\Z"
    % b"|".join(_PREPOSITIONS)
)


class Entity(NamedTuple):
    """A name or a place, with offsets in the decoded message."""

    cls: str
    rule: str
    start: int
    end: int


def person(text: bytes, name: Span) -> Iterator[Entity]:
    """The name, and its later mentions."""
    return (Entity("person", PERSON_IN_PROSE, *span) for span in name_model.mentions(text, name))


def find(text: bytes, runs: Sequence[Span]) -> list[Entity]:
    """The names and places among these runs of capitalized words."""
    found: list[Entity] = []
    scores = name_model.shipped().scores
    for start, end in runs:
        if text.endswith(_PREPOSITIONS, 0, start) and _LIVES.search(text, max(0, start - 16), start):
            found.append(Entity("location", "location.context", start, end))
        elif (scored := scores(text, start, end)) and (name := name_model.name_among(scored, THRESHOLD)):
            found += person(text, name)
    return found
