"""Judges whether a value is a credential, a placeholder, the name of a credential, or a harmless sample."""

import base64
import re
from itertools import pairwise
from string import ascii_lowercase
from typing import Final

from detectors import data

FORMATS: Final = data.load("secrets.toml")
MAX_SECRET_BYTES: Final = 16_384
_JUDGED: Final = 400  # characters of a value


def _any_of(name: str) -> str:
    return f"(?:{'|'.join(FORMATS['values'][name].split())})"


_PLACEHOLDER = re.compile(_any_of("placeholders"), re.IGNORECASE)
_REFERENCE = re.compile(_any_of("references"))
_LABEL_WORD = re.compile(_any_of("label_words"), re.IGNORECASE)
_SENTENCE = re.compile(rf".*\b{_any_of('sentence_words')}\b", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_JOINED_WORDS = re.compile(r"[A-Za-z]+(?:[_./-]+(?:[A-Za-z]+|v?\d{1,2}|20\d\d))*")
_TRANSITION = re.compile(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z][a-z]?[A-Z]")


def is_placeholder(value: str) -> bool:
    """Whether the value only shows where a credential would go."""
    return bool(_PLACEHOLDER.match(value, 0, _JUDGED))


def is_wordy(value: str) -> bool:
    """Whether the value's letters fall into words, as in `Ed25519PrivateKey` and not in `r7Kq2vX9z`."""
    words = _WORD.findall(value, 0, _JUDGED)
    letters = sum(map(len, words))
    return letters >= 3 * len(words) > 0 and letters * 5 >= min(len(value), _JUDGED) * 3


def looks_random(value: str) -> bool:
    """Whether the value mixes letters and digits as generated keys do, and joined words do not."""
    mixed = len(_TRANSITION.findall(value, 0, _JUDGED)) >= 2
    return mixed or not is_wordy(value) or value[-6:].isdigit() or (len(value) >= 24 and value.isalnum())


def mentions_a_credential(value: str) -> bool:
    """Whether one of the value's words is a word such as `password`, as in `settings.db_password`."""
    return is_wordy(value) and any(map(_LABEL_WORD.fullmatch, _WORD.findall(value, 0, _JUDGED)))


def _names_a_credential(value: str) -> bool:
    """Whether the value says where a credential is kept, as `DB_PASSWORD` and `/run/secrets/db` do."""
    if _REFERENCE.match(value, 0, _JUDGED):
        return True
    return bool(_JOINED_WORDS.fullmatch(value)) and mentions_a_credential(value)


def is_password(value: str) -> bool:
    if len(value) < 4 or is_placeholder(value) or (" " in value and _SENTENCE.match(value, 0, _JUDGED)):
        return False
    # People do choose `my-secret-horse`, but a value that ends with its label is a name.
    chosen = mentions_a_credential(value) and not _LABEL_WORD.fullmatch(_WORD.findall(value)[-1])
    return not _names_a_credential(value) or (chosen and not _REFERENCE.match(value, 0, _JUDGED))


def is_key(value: str) -> bool:
    if len(value) < 6 or " " in value or is_placeholder(value) or _names_a_credential(value):
        return False
    return len(value) >= (10 if value.isalpha() and value.islower() else 16) or not (
        is_wordy(value) and _JOINED_WORDS.fullmatch(value)
    )


def is_token(value: str) -> bool:
    return len(value) >= 16 and is_key(value) and looks_random(value)


def basic_password(value: str) -> str:
    """The password in a Base64 `user:password`, or the user if that is all. Empty if it is no such pair."""
    try:
        pair = base64.b64decode(value.rstrip("=") + "==", altchars=b"-_").decode()
    except ValueError:
        return ""
    user, colon, password = pair.partition(":")
    return password or user if colon and pair.isprintable() else ""


_PREFIXES = [each for entry in FORMATS["vendors"].values() for each in entry.get("prefixes", "").split()]
_VENDOR_PREFIX = re.compile("|".join(map(re.escape, sorted(_PREFIXES, key=len, reverse=True))))
_DOCUMENTED = re.compile(_any_of("documented"))
_SAMPLE_WORD = re.compile(_any_of("sample_words"), re.IGNORECASE)
_COUNTING = "|".join(f"{a}(?={b})" for run in (ascii_lowercase, "01234567890") for a, b in pairwise(run))
_MADE_UP = re.compile(
    rf"{_SAMPLE_WORD.pattern}|{_any_of('filler_words')}|(?:{_COUNTING}){{2,}}+.|(.)\1{{3,}}|[\W_]|\d\Z",
    re.IGNORECASE,
)


def is_sample(value: str) -> bool:
    """Whether a credential opens nothing: a vendor's documented example, or wholly words such as `test`.

    Only the value is read, and all of it must be accounted for. So no text near or around a live key makes
    it a sample.
    """
    prefix = _VENDOR_PREFIX.match(value)
    body = value[prefix.end() :] if prefix else value
    if _DOCUMENTED.fullmatch(value) or _DOCUMENTED.fullmatch(body):
        return True
    # `password123` is made up too, and somebody's real password.
    marked = prefix or len(value) >= 16 or _SAMPLE_WORD.search(value) or _LABEL_WORD.fullmatch(value)
    return bool(marked) and len(body) <= _JUDGED and not _MADE_UP.sub("", body)
