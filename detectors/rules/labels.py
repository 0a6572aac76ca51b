"""What the words or the field name before a number say that it is."""

import re
from enum import Enum, auto
from functools import lru_cache

from detectors import data
from detectors.scan import MAX_REMEMBERED_WORDS, Scan

_REACH = 64


class Label(Enum):
    PHONE = auto()
    CALL = auto()  # a word that often comes before a phone number, and before much else
    CARD_NUMBER = auto()
    CARD = auto()
    PAYMENT = auto()  # makes a card of a number with a rare length, if its checksum holds
    SSN = auto()
    IBAN = auto()
    ID = auto()  # of anything, a person included
    SERIAL = auto()  # names a number that machines make, which may be long
    OTHER = auto()  # names some other number, but may also stand before a card's
    FILLER = auto()  # may stand between a label and its number


RULING_OUT = (Label.ID, Label.SERIAL, Label.OTHER)

_PATTERNS = {
    Label[name.upper()]: re.compile("|".join(words.split()))
    for name, words in data.load("words.toml")["labels"].items()
}
# These two read backwards. A key such as `number` leaves it to the key above to say what of.
# The protocol's own key, `text`, says nothing.
_KEY = re.compile(rb'(?:"\\*+)? ?:"\\*+(?!rebmun"|eulav"|txet")([\w -]++)"')
_BETWEEN_FIELDS = re.compile(rb"""(?<=:)"txet"|,["']|["']\\*+(?: ?| ++n\\++),""")
_CARD_NUMBER = re.compile(rb"(?i)card[ _-]?n(?:um|o\b)")
_LETTERS = bytes(byte if chr(byte).isalpha() or byte > 127 else 32 for byte in range(256))
_LAST_HUMP = re.compile(r"(?<=[a-z])[A-Z][a-z]+\Z")


@lru_cache(MAX_REMEMBERED_WORDS)
def _label_of(word: bytes) -> Label | None:
    spelled = word.decode(errors="ignore")
    hump = _LAST_HUMP.search(spelled)
    for form in (spelled, spelled.lower(), *([hump[0].lower()] if hump else [])):
        for label, pattern in _PATTERNS.items():
            if pattern.fullmatch(form):
                # In `orderNumber`, the label is the word before the filler.
                joined = label is Label.FILLER and len(form) < len(word)
                return _label_of(word[: -len(form)]) if joined else label
    return None


def _label_in(phrase: bytes) -> Label | None:
    """The last label. One that rules a number out counts only right beside it."""
    beside, payment, card = True, False, None
    for word in reversed(phrase.replace(b"\\n", b" ").replace(b"\\t", b" ").translate(_LETTERS).split()):
        label = _label_of(word)
        if label is Label.FILLER:
            continue
        if card:
            return label if label is Label.CARD_NUMBER else card
        if label is Label.CARD:
            card = Label.CARD_NUMBER if _CARD_NUMBER.search(phrase) else label
        elif label is None or label is Label.PAYMENT or (not beside and label in RULING_OUT):
            beside, payment = False, payment or label is Label.PAYMENT
        elif label is not Label.CARD_NUMBER or b"card" in phrase.lower() or word.lower().startswith(b"cc"):
            return label
    return card or (Label.PAYMENT if payment else None)


_label_of_key = lru_cache(MAX_REMEMBERED_WORDS)(_label_in)


def label_before(scan: Scan, position: int) -> Label | None:
    """What the number's field name, or else the nearest words in the same field, call it."""
    left = scan.backwards(position, _REACH)
    if key := _KEY.match(left):
        return _label_of_key(key[1][::-1])
    other_field = _BETWEEN_FIELDS.search(left)
    return _label_in(left[: other_field.start() if other_field else _REACH][::-1])
