"""Card numbers, IBANs and US social security numbers: a checksum or a label confirms each."""

import re

from detectors import data
from detectors.rules.labels import Label, label_before
from detectors.scan import START, Scan, Trigger

# A number that is not a piece of a longer one, of a UUID or of a name.
ALONE = START + rb"(?<!\d[.-])(?<![0-9a-f]{4}-)"
ENDS = rb"(?![A-Za-z0-9_]|[.-]\d|-[0-9a-f]{4}|-[A-Z]\b)"

_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")
_CARD = re.compile(
    ALONE + rb"(\d{12,19}+|\d{4}([ .-])(?:\d{4}\2\d{4}\2\d{1,4}(?:\2\d{3}\b)?|\d{6}\2\d{4,5}))(?:\.0)?" + ENDS
)
# ISO/IEC 7812 ranges, with the lengths that are common enough to need no label.
_ISSUED = re.compile(
    rb"4\d{15}|5[1-5]\d{14}|2(?:20[0-4]|22[1-9]|2[3-9]\d|[3-6]\d\d|7[01]\d|720)\d{12}|3[47]\d{13}"
    rb"|3(?:0[0-5]|[689]\d)\d{11}|35\d{14}|(?:2131|1800)\d{11}|(?:6[0-57]|50|5[6-8])\d{14}"
)


def passes_luhn(digits: bytes) -> bool:
    return (sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - 48 * len(digits)) % 10 == 0


def card_at(scan: Scan, start: int, label: Label | None = None) -> bool:
    """Reports the card number that starts here, and says whether there was one."""
    if not (found := _CARD.match(scan.text, start)):
        return False
    digits, end = found[1].translate(None, b" .-"), found.end(1)
    if found[2] and len(digits) > 16 and not passes_luhn(digits):
        digits, end = digits[:-3], end - 4  # the last group was a security code
    valid, label = passes_luhn(digits), label or label_before(scan, start)
    if valid and _ISSUED.fullmatch(digits):
        rule = "credit_card.luhn" if found[2] or label not in (Label.ID, Label.SERIAL) else None
    elif label is Label.CARD_NUMBER or (label is Label.CARD and (valid or _ISSUED.fullmatch(digits))):
        rule = "credit_card.labelled" if digits.strip(digits[:1]) else None
    else:
        likely = (found[2] or label is Label.PAYMENT) and len(digits) > 12 and digits[0] in b"456"
        rule = "credit_card.luhn" if valid and likely else None
    if rule:
        scan.add_number("credit_card", rule, start, end)
    return rule is not None


def _card(scan: Scan, end: int) -> None:
    if end > scan.claimed:
        card_at(scan, end - 12)


_SSN = re.compile(ALONE + rb"(?!000)\d{3}([ .-]?)(?!00)\d\d\1(?!0000)\d{4}" + ENDS)


def ssn_at(scan: Scan, start: int, label: Label | None = None) -> bool:
    """Reports the social security number that starts here, and says whether there was one."""
    if not (found := _SSN.match(scan.text, start)):
        return False
    label = label or label_before(scan, start)
    if label is Label.SSN:
        scan.add_number("us_ssn", "us_ssn.labelled", *found.span())
    elif (
        found[1] == b"-"
        and label not in (Label.SERIAL, Label.OTHER, Label.PHONE)
        and not found[0].startswith((b"9", b"666"))
    ):
        scan.add_number("us_ssn", "us_ssn.format", *found.span())
    return scan.claimed == found.end()


def _ssn(scan: Scan, end: int) -> None:
    if end > scan.claimed:
        ssn_at(scan, end - 11)


_COUNTRIES = {int(length): codes for length, codes in data.load("words.toml")["iban_countries"].items()}
_IBAN_LENGTHS = {code.encode(): length for length, codes in _COUNTRIES.items() for code in codes.split()}
_IBANS = {length: re.compile(rb"\w{4}(?:[ -]?[A-Za-z0-9]){%d}\b" % (length - 4)) for length in _COUNTRIES}
_ANY_IBAN = re.compile(
    rb"[A-Z]{2}\d\d(?:[A-Z0-9]{11,30}|(?: [A-Z0-9]{4}){2,7}(?: (?=\w*\d)[A-Z0-9]{1,3})?)\b"
)
_BANKING = re.compile(
    rb"(?i)iban|account|acct|bank|beneficiar|transfer|wire|payment|konto|compte|cuenta|conto"
)
_BEGINS_IBAN = re.compile(START + rb"[A-Za-z]{2}")
_HEX = re.compile(rb"[A-F]{2}\d+[A-F][\dA-F]+\Z")
_HASH = re.compile(rb"[a-f]{2}\d*[a-f][\da-f-]*")
_AS_DIGITS = {letter: str(letter - 55) for letter in range(65, 91)}


def _passes_mod97(iban: bytes) -> bool:
    compact = iban.translate(None, b" -").upper().decode()
    return int((compact[4:] + compact[:4]).translate(_AS_DIGITS)) % 97 == 1


def _iban(scan: Scan, start: int) -> None:
    text = scan.text
    if start < scan.claimed or not _BEGINS_IBAN.match(text, start):
        return
    length = _IBAN_LENGTHS.get(text[start : start + 2].upper())
    found = _IBANS[length].match(text, start) if length else None
    if found and _passes_mod97(found[0]) and not _HASH.fullmatch(found[0]):
        scan.add_number("iban", "iban.checksum", *found.span())
    elif found := _ANY_IBAN.match(text, start):
        # A mistyped IBAN still names its owner's account.
        label = label_before(scan, start)
        likely = length and (_passes_mod97(found[0]) or _BANKING.search(scan.before(start, 96)))
        if label is Label.IBAN or (
            likely and label not in (Label.ID, Label.SERIAL) and not _HEX.match(found[0])
        ):
            scan.add_number("iban", "iban.labelled", *found.span())


TRIGGERS = [
    Trigger(rb"(?:^|[^0-9.]|\D\.)(?:[2-6]\d{3}|1800)(?:\d{8}|[ .-]\d{4}[ .-]\d\d|[ .-]\d{6}[ .-])", _card),
    Trigger(rb"\d{3}-\d\d-\d{4}", _ssn),
    Trigger(rb"[A-Z]{2}\d\d[A-Z0-9 -]{11}", lambda scan, end: _iban(scan, end - 15), cost=20),
    # In lower case. A trigger that began with any two letters would slow the scan of all text by a third.
    Trigger(
        rb"\D\d\d(?:\d{13}|[a-z]{4}\d{9}| [a-z\d]{4} \d{4} \d\d)", lambda scan, end: _iban(scan, end - 17)
    ),
]
