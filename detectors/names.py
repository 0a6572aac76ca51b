"""Whether a short value, such as a field's or a cell's, is a person's name."""

import html
import re
import unicodedata
from functools import cache
from typing import Final

from detectors import data

MAX_NAME_LENGTH: Final = 200  # with its markup

_LISTS = data.load("words.toml")["names"]
TITLES: Final = frozenset(_LISTS["titles"].split())
PARTICLES: Final = frozenset(_LISTS["particles"].split())
NOT_PEOPLE: Final = frozenset(_LISTS["not_people"].split())

# Tags, a link's target, emphasis, and a remark or a nickname in brackets or quotes.
_MARKUP = re.compile(r"<[^<>]*>|\([^()]*\)|\"+\w+\"+|[*\[\]]|\b_+|_+\b")
_WORDS = re.compile(r"[^\s,.·・]+")
_UNSPACED_SCRIPT: Final = "\u2e80"  # from here on: Chinese, Japanese and Korean
_SLAVIC_SURNAME = re.compile(r"..(?:[оеё]ва?|[иы]на?|ск(?:ий|ая)|енко|[чу]ук|ович|[ое]вна)\Z")


@cache
def word_sorts() -> dict[str, str]:
    """For each known word, a letter for each list that has it.

    G is a given name, F a family name and P a place. C is mostly written in lower case, c sometimes, and x
    is common in another language.
    """
    return {
        word: sort for sort, words in data.load("word_sorts.json")["sorts"].items() for word in words.split()
    }


def listed_form(word: str) -> str:
    """The word as the lists hold it: in lower case and without accents."""
    if word.isascii():
        return word.lower()
    if word[0] >= _UNSPACED_SCRIPT:
        return word
    return "".join(
        each for each in unicodedata.normalize("NFKD", word.lower()) if not unicodedata.combining(each)
    )


def sort_of(word: str) -> str:
    """The lists that hold a word, or its first part if it has a hyphen."""
    return word_sorts().get(listed_form(word).partition("-")[0], "")


def _words(value: str) -> list[str]:
    """The words of a value that is shaped like a name, without markup. Otherwise none."""
    words = _WORDS.findall(_MARKUP.sub(" ", html.unescape(value))) if len(value) <= MAX_NAME_LENGTH else []
    letters = "".join(words).replace("'", "").replace("-", "")
    spelled = letters.isalpha() or all(unicodedata.category(each)[0] in "LM" for each in letters)
    shaped = spelled and len(words) <= 7 and (len(letters) > 1 or not letters.isascii())
    return words if shaped and NOT_PEOPLE.isdisjoint(map(str.lower, words)) else []


def is_name_part(value: str) -> bool:
    """For a field such as `last_name`, where any word will do."""
    return bool(_words(value))


def is_full_name(value: str) -> bool:
    """For a field that should hold a person. Ordinary words, as in `Front Desk`, are not one."""
    words = _words(value)
    if not words or (not words[0][0].isascii() and not words[0][0].isupper() and not words[0][0].islower()):
        return bool(words) and len(value) <= 40  # a script without capitals
    sorts = [sort_of(word) for word in words]
    if len(words) == 1:
        return "G" in sorts[0] or (
            words[0].istitle() and not set(sorts[0]) & set("CcP") and not value.isascii()
        )
    if ("G" in sorts[0] and "C" not in sorts[0]) or words[0].lower() in TITLES:
        return True
    capitalized = all(word[0].isupper() or word in PARTICLES or "-" in word for word in words)
    return (capitalized or "F" in sorts[-1]) and (
        ("G" in sorts[0] and "F" in sorts[-1]) or not all("c" in sort.lower() for sort in sorts)
    )


def is_known_name(value: str) -> bool:
    """For a field that may hold anything: a title or a given name and then more, or a listed family name."""
    words = _words(value)
    if words and words[0][0] >= _UNSPACED_SCRIPT:
        joined = "".join(words)
        # The family name comes first, and one to three characters follow it.
        return any(
            "F" in sort_of(joined[:size]) and 0 < len(joined) - size <= 3 - (size == 1) for size in (1, 2, 3)
        )
    if len(words) < 2 or not words[-1][0].isupper():
        return False
    first, last = sort_of(words[-1 if "," in value else 0]), sort_of(words[0 if "," in value else -1])
    if words[0].lower() in TITLES or (_SLAVIC_SURNAME.search(words[0]) and "G" in sort_of(words[1])):
        return True
    return (
        "G" in first and ("F" in last or not set(last) & set("CcP")) and ("C" not in first or "C" not in last)
    )
