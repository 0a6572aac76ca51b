"""What the words or the field name before a number say that it is."""

import re
from enum import Enum, auto

from processors.classify.page import Memo, Page

_REACH = 64


class Label(Enum):
    PHONE = auto()
    CALL = auto()  # a word that often comes before a phone number, and before much else
    CARD_NUMBER = auto()
    CARD = auto()
    SSN = auto()
    IBAN = auto()
    ID = auto()  # of anything, a person included
    OTHER = auto()  # names some other kind of number
    FILLER = auto()  # may stand between a label and its number


_WORDS = {
    Label.ID: r"\w*[a-z]I[dD]s?|ids?|uuid|guid|identifier|identification|tax|tin|licen[cs]e|passport",
    Label.OTHER: (
        r"orders?|invoice|inv|ref|reference|account|acct|serial|tracking|isbn|issn|ean|upc|gtin|sku|part|ticket"
        r"|case|claim|policy|routing|imei|iccid|version|\w*timestamp|ts|time|date|created|updated|verified"
        r"|expires|code|zip|postal|txn|transaction|confirmation|ein|npi|mrn|record|amount|total|balance|count"
        r"|size|bytes|duration|port|pin|seed|nonce|hash|checksum|\w*cursor|\w*token|offset|sequence|seq|doi|po"
        r"|item|model|batch|lot|shipment|booking|contract|registration|users|sales|revenue|price|inode"
    ),
    Label.SSN: r"\w*ssns?|ssn\w*|ss|socialsecurity\w*|social|itin",
    Label.IBAN: r"\w*iban\w*",
    Label.CARD_NUMBER: r"\w*(?:creditcard|debitcard|cardnum|cardno|ccnum)\w*|credit|debit|ccn",
    Label.CARD: r"\w*cards?|cc|pan|visa|amex|maestro|discover|diners|jcb|kreditkarte\w*|carte|tarjeta|carta",
    Label.PHONE: (
        r"\w*phones?(?:n[uo]\w*)?|tel(?:no|nr)?|t[eé]l[eé](?:f[oó]o?n|phone)\w*|tél|tlf|ph|mob|mobile(?:n[uo]\w*)?"
        r"|mobil|cell(?:ular)?|celular|cellulare|móvil|handy\w*|(?:tele)?fax\w*|facsimile|whatsapp|msisdn|hotline"
        r"|helpline|landline|contactn[uo]\w*|rufnummer|телефон\w*|тел|\w*(?:电话|手机|電話|전화)\w*"
    ),
    Label.CALL: r"call(?:ed|ing|back)?|dial|contact(?:ed)?|reach(?:ed)?|sms|text|office|desk|home|work|direct",
    Label.FILLER: r"numbers?|num|no|nr|nbr|is|was|of|value|n",
}
_PATTERNS = {label: re.compile(words) for label, words in _WORDS.items()}
# These two read backwards. A key such as `number` leaves it to the key above to say what of.
_KEY = re.compile(rb'(?:"\\*+)? ?:"\\*+(?!rebmun"|eulav")([\w -]++)"')
_BETWEEN_FIELDS = re.compile(rb""",["']|["']\\*+(?: ?| ++n\\++),""")
_CARD_NUMBER = re.compile(rb"(?i)card[ _-]?n(?:um|o\b)")
_LETTERS = bytes(byte if chr(byte).isalpha() or byte > 127 else 32 for byte in range(256))
_LAST_HUMP = re.compile(r"(?<=[a-z])[A-Z][a-z]+\Z")


def _label_of(word: bytes) -> Label | None:
    spelled = word.decode(errors="ignore")
    hump = _LAST_HUMP.search(spelled)
    for form in (spelled, spelled.lower(), *([hump[0].lower()] if hump else [])):
        for label, pattern in _PATTERNS.items():
            if pattern.fullmatch(form):
                # In `orderNumber`, the label is the word before the filler.
                return (
                    _label_of(word[: -len(form)])
                    if label is Label.FILLER and len(form) < len(word)
                    else label
                )
    return None


_labels = Memo(_label_of)


def _label_in(phrase: bytes) -> Label | None:
    """The last label. One that rules a number out counts only right beside it."""
    beside, card = True, None
    for word in reversed(phrase.replace(b"\\n", b" ").replace(b"\\t", b" ").translate(_LETTERS).split()):
        label = _labels[word]
        if label is Label.FILLER:
            continue
        if card:
            return label if label is Label.CARD_NUMBER else card
        if label is Label.CARD:
            card = Label.CARD_NUMBER if _CARD_NUMBER.search(phrase) else label
        elif label is None or (not beside and label in (Label.ID, Label.OTHER)):
            beside = False
        elif label is not Label.CARD_NUMBER or b"card" in phrase.lower() or word.lower().startswith(b"cc"):
            return label
    return card


_by_reversed_key: Memo[bytes, Label | None] = Memo(lambda key: _label_in(key[::-1]))


def label_before(page: Page, position: int) -> Label | None:
    """What the number's field name, or else the nearest words in the same field, call it."""
    left = page.backwards(position, _REACH)
    if key := _KEY.match(left):
        return _by_reversed_key[key[1]]
    other_field = _BETWEEN_FIELDS.search(left)
    return _label_in(left[: other_field.start() if other_field else _REACH][::-1])
