"""What the words or the field name before a number say that it is."""

import re
from enum import Enum, auto

from detectors.page import Memo, Page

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

_WORDS = {
    Label.ID: r"\w*[a-z]I[dD]s?|ids?|uuid|guid|identifier|identification|tax|tin|licen[cs]e|passport",
    Label.SERIAL: (
        r"orders?|invoice|inv|serial|tracking|isbn|issn|ean|upc|gtin|sku|part|imei|iccid|version|\w*timestamp"
        r"|ts|time|created|updated|expires|count|size|bytes|duration|seed|nonce|hash|checksum|\w*cursor"
        r"|\w*token|offset|sequence|seq|doi|po|shipment|inode"
    ),
    Label.OTHER: (
        r"ref|reference|account|acct|ticket|case|claim|policy|routing|date|verified|code|zip|postal|txn|ein"
        r"|transaction|confirmation|npi|mrn|record|amount|total|balance|port|pin|item|model|batch|lot"
        r"|booking|contract|registration|users|sales|revenue|price"
    ),
    Label.SSN: r"\w*ssns?|ssn\w*|ss|socialsecurity\w*|social|itin",
    Label.IBAN: r"\w*iban\w*",
    Label.CARD_NUMBER: r"\w*(?:creditcard|debitcard|cardnum|cardno|ccnum)\w*|credit|debit|ccn",
    Label.CARD: r"\w*cards?|cc|pan|visa|amex|maestro|discover|diners|jcb|kreditkarte\w*|carte|tarjeta|carta"
    r"|kaart|kort|cartão",
    Label.PAYMENT: r"charged?|billed|payments?|paid|pay|purchases?",
    Label.PHONE: (
        r"\w*phones?(?:n[uo]\w*)?|tel(?:no|nr)?|t[eé]l[eé](?:f[oó]o?n"
        r"|phone)\w*|tél|tlf|ph|mob|mobile(?:n[uo]\w*)?"
        r"|mobil|cell(?:ular)?|celular|cellulare|móvil|handy\w*|(?:tele)?fax\w*"
        r"|facsimile|whatsapp|msisdn|hotline"
        r"|helpline|landline|tfn|tfno|gsm|puh\w*|contactn[uo]\w*|rufnummer|телефон\w*|тел|\w*(?:电话|手机|電話|전화)\w*"
    ),
    Label.CALL: r"call(?:ed|ing|back)?|dial|contact(?:ed)?|reach(?:ed)?|sms|text"
    r"|messages?|office|desk|home|work|direct|line|my|assistance|phoning|ring|answering|kontakt\w*|contact[oe]\w*"
    r"|contatt\w+|llam[ae]\w*|chiam[ai]\w*|appel[ea]\w*|joindre|ligue|anrufen|erreich\w+|bel|bellen",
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
    beside, payment, card = True, False, None
    for word in reversed(phrase.replace(b"\\n", b" ").replace(b"\\t", b" ").translate(_LETTERS).split()):
        label = _labels[word]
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


_by_reversed_key: Memo[bytes, Label | None] = Memo(lambda key: _label_in(key[::-1]))


def label_before(page: Page, position: int) -> Label | None:
    """What the number's field name, or else the nearest words in the same field, call it."""
    left = page.backwards(position, _REACH)
    if key := _KEY.match(left):
        return _by_reversed_key[key[1]]
    other_field = _BETWEEN_FIELDS.search(left)
    return _label_in(left[: other_field.start() if other_field else _REACH][::-1])
