"""Whether a short value is shaped like a person's name."""

import re
import unicodedata
from typing import Final

from detectors import stored

GIVEN_NAMES: Final = frozenset(stored.read("given_names.json")["names"].split())
TITLES: Final = frozenset(
    ["mr", "mrs", "ms", "miss", "mx", "dr", "prof", "sir", "dame", "rev", "herr", "frau", "mme", "sr", "sra"]
)
PARTICLES: Final = frozenset(
    """van von de der den del della di da dos du la le bin ibn al el ter y""".split()  # noqa: SIM905
)

# Words that make a name an organization's, a place's, a type's or a form's own label.
NOT_PEOPLE: Final = frozenset(
    """inc llc ltd limited corp corporation company co gmbh ag plc sa bv group holdings bank
    university college school hospital clinic center centre institute foundation association
    services service solutions systems technologies industries enterprises partners associates
    consulting insurance store shop market hotel restaurant cafe airport street avenue road park
    city county team department support sales admin administrator bot server client app api
    desktop studio code project report account customer user name first last full given family
    surname firstname lastname string str text varchar optional required none null nil true
    false undefined unknown anonymous any field column value type test default the of and for
    asc desc number integer object new your not no yes""".split()  # noqa: SIM905
)

_LETTERS = r"[^\W\d_]{1,30}+(?:[\u0300-\u036f]++[^\W\d_]{0,30}+){0,8}+"  # an accent may follow its letter
_WORD = rf"{_LETTERS}(?:['-]{_LETTERS}){{0,2}}+\.?"
_NAME = re.compile(rf"{_WORD}(?:,? {_WORD}){{0,5}}")
_WORDS = re.compile(r"[^\s,.]+")


def plain(word: str) -> str:
    """In lower case, without accents."""
    return (
        word.lower()
        if word.isascii()
        else unicodedata.normalize("NFKD", word.lower()).encode("ascii", "ignore").decode()
    )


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
        return plain(value) in GIVEN_NAMES or not (value.islower() or value[0].isupper())
    return all(not word[0].islower() or word in PARTICLES for word in words) or plain(words[0]) in GIVEN_NAMES


def begins_a_name(word: str) -> bool:
    return (word := plain(word)) in GIVEN_NAMES or word in TITLES


def is_known_name(value: str) -> bool:
    """A full name that begins with a title or a common given name, or ends with one after a comma."""
    first, space, _ = value.rpartition(", ")[2].partition(" ")
    return bool(space or ", " in value) and begins_a_name(first.rstrip(".")) and is_full_name(value)
