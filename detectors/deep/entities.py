"""Names and places without a download: the inline tier's model of names, on every capitalized word."""

import re
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from detectors import name_model
from detectors.name_model import Span
from schemas.classes import PERSON_IN_PROSE

THRESHOLD: Final = -0.3  # a missed name costs more than a word masked in the console

_LIVES = re.compile(
    rb"\b(?:liv(?:es?|ed|ing)|resid(?:es?|ed|ing)|born|raised|grew up"
    rb"|based|moved|relocated) (?:in|to|at|near) \Z"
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
    for start, end in runs:
        if _LIVES.search(text, max(0, start - 16), start):
            found.append(Entity("location", "location.context", start, end))
        elif name := name_model.name_among(name_model.shipped().scores(text, start, end), THRESHOLD):
            found += person(text, name)
    return found
