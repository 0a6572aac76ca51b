"""Whether a short value is shaped like a person's name."""

import re
import unicodedata
from typing import Final

from detectors import data

GIVEN_NAMES: Final = frozenset(data.load("given_names.json")["names"].split())
_LISTS = data.load("words.toml")["names"]
TITLES: Final = frozenset(_LISTS["titles"].split())
PARTICLES: Final = frozenset(_LISTS["particles"].split())
NOT_PEOPLE: Final = frozenset(_LISTS["not_people"].split())

_LETTERS = r"[^\W\d_]{1,30}+(?:[\u0300-\u036f]++[^\W\d_]{0,30}+){0,8}+"  # an accent may follow its letter
_WORD = rf"{_LETTERS}(?:['-]{_LETTERS}){{0,2}}+\.?"
_NAME = re.compile(rf"{_WORD}(?:,? {_WORD}){{0,5}}")
_WORDS = re.compile(r"[^\s,.]+")


def unaccented(word: str) -> str:
    """The word in lower-case ASCII, as the lists of names hold it."""
    return unicodedata.normalize("NFKD", word.lower()).encode("ascii", "ignore").decode()


def is_name_part(value: str) -> bool:
    return (
        len(value) > 1
        and bool(_NAME.fullmatch(value))
        and NOT_PEOPLE.isdisjoint(_WORDS.findall(value.lower()))
    )


def is_full_name(value: str) -> bool:
    if not is_name_part(value):
        return False
    words = value.split()
    if len(words) == 1:
        return unaccented(value) in GIVEN_NAMES or not (value.islower() or value[0].isupper())
    return (
        all(not word[0].islower() or word in PARTICLES for word in words)
        or unaccented(words[0]) in GIVEN_NAMES
    )


def begins_a_name(word: str) -> bool:
    return (word := unaccented(word)) in GIVEN_NAMES or word in TITLES


def is_known_name(value: str) -> bool:
    """A full name that begins with a title or a common given name, or ends with one after a comma."""
    first, space, _ = value.rpartition(", ")[2].partition(" ")
    return bool(space or ", " in value) and begins_a_name(first.rstrip(".")) and is_full_name(value)
