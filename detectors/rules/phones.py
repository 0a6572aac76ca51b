"""Phone numbers. A few layouts speak for themselves; any other needs a label."""

import re
from functools import cache

from detectors import data
from detectors.rules.labels import RULING_OUT, Label, label_before
from detectors.rules.numbers import ALONE, card_at, ssn_at
from detectors.scan import START, Scan, Trigger, match_length

_EXTENSION = rb"(?: ?(?:x|ext\.? ?)\d{1,6})?"
_ENDS = _EXTENSION + rb"(?![A-Za-z0-9_%@]|[.:/-]\d|,\d{3}\b|-[A-Za-z]+\d)"
_GROUPS = rb"(?:(?:[ ./-]| [/-] )?(?:\(\d{1,5}\)|\d{1,15}+)){0,7}"

_INTERNATIONAL = re.compile(
    START
    + rb"(?<![+=]\+)(?<![+)\]])(?!(?<=[\w)\]] )\+ \d++(?: [-/*] |\)))(\(?\+ ?\(?[1-9]\d{0,14}+\)?%b)%b"
    % (_GROUPS, _ENDS)
)
_NORTH_AMERICAN = re.compile(
    ALONE
    + rb"((?:(?:00)?1[ .-]?)?(?:\(\d{3}\)[ .-]{0,2}\d{3}[ .-]?|\d{3}(?:-\d{3}-|\.\d{3}\.|[ /]\d{3}-))\d{4}"
    rb"|(?<!\d )(?:1 )?[2-9]\d\d [2-9]\d\d \d{4}(?! \d))" + _ENDS
)
# A trunk zero, or 00, then the groups that Europe, Asia, Africa and Oceania write.
_NATIONAL = re.compile(
    ALONE + rb"(?<!\d )(?<![:,/]\d)(?<!\d[:,/])(0[1-9]([ .-])\d\d(?:\2\d\d){3}"
    rb"|(?:\(0[1-9]\d{0,4}\) ?|0[1-9]\d{0,3}[ /-]|00[1-9]\d{0,2}[ -])\d{2,8}+(?:[ -]\d{2,5}+){0,3}"
    rb"|(?:[78] ?)?\(\d{2,4}\) ?\d{3,5}(?:[ -]\d{4}|[ -]\d\d[ -]\d\d))" + _ENDS
)
_LABELLED = re.compile(
    START + rb"(?<!\d[.,:-])(?<!CVE-)((?:\+ ?)?(?:\(\+?\d{1,5}\)|\d{1,15}+)%b)%b" % (_GROUPS, _ENDS)
)
_NOT_A_PHONE = re.compile(
    rb"(?:19|20)\d\d([./-])\d\d?\1\d\d?\b|\d\d?([./-])\d\d?\2(?:19|20)\d\d\b"  # dates
    rb"|(?:19|20)\d\d ?- ?(?:19|20)\d\d\Z|\+?\d+\.\d+\Z|\d{1,3}(?:\.\d{1,3}){3}\Z"  # years, decimals, IPs
    rb"|\+?\d{1,3}(?:[ .]\d{3})*[ .]000\Z|\+?(?:\d ){4}"  # round sums, rows of digits
    rb"|\d+\.\d\.\d|\d\.\d+\.\d+\Z|\d+00 ?- ?\d+00\Z|\+ \d+\Z"  # versions, ranges, additions
    rb"|\+? \d+\) ?[-/]|\+\d{4,}\)|\+ (?:\d{4,} ?[-/.]|\d\.\d{4})"  # arithmetic
    rb"|\+\d{5,6}-\d\d-\d\d\Z|0\d 0\d 0\d 0\d"  # far dates, bytes
)
_TIMESTAMP = re.compile(rb"1[2-9]\d{8}(?:\d{3})?\Z")
_SSN_LAYOUT = re.compile(rb"\d{3}-\d\d-\d{4}\Z")
_OPERATOR = re.compile(rb"\)? ?(?:[*%^]|<<|>>) ?[\d(]|\) ?[/+] ?\d")  # after a number: it is part of a sum
_NOT_DIGITS = b"+() ./-"


@cache
def _national_lengths() -> dict[bytes, frozenset[int]]:
    """The lengths that a national number may have, by country calling code."""
    import phonenumbers

    def lengths(regions: tuple[str, ...]) -> frozenset[int]:
        known = filter(None, map(phonenumbers.PhoneMetadata.metadata_for_region, regions))
        return frozenset(
            n for region in known if region.general_desc for n in region.general_desc.possible_length
        )

    return {
        b"%d" % code: lengths(regions) for code, regions in phonenumbers.COUNTRY_CODE_TO_REGION_CODE.items()
    }


def _can_be_dialled(digits: bytes) -> bool:
    if digits[0] == 0x31:
        return len(digits) == 11
    return any(len(digits) - size in _national_lengths().get(digits[:size], ()) for size in (1, 2, 3))


def is_phone(number: bytes, least: int = 7) -> bool:
    return least <= len(number.translate(None, _NOT_DIGITS)) <= 15 and not _NOT_A_PHONE.match(number)


def _international_at(scan: Scan, start: int) -> bool:
    if not (found := _INTERNATIONAL.match(scan.text, start)) or _OPERATOR.match(scan.text, found.end()):
        return False
    number = found[1]
    if number[0] == 0x28 and b")" not in number:
        number, start = number[1:], start + 1
    digits = number.translate(None, _NOT_DIGITS)
    if not 8 <= len(digits) <= 15 or _NOT_A_PHONE.match(number):
        return False
    # A plus also marks a sum or a line of a diff, so a doubtful layout must fit its country's plan.
    doubtful = number[1] == 0x20 or len(number) == len(digits) + 1 or len(number) < 12
    if doubtful and not _can_be_dialled(digits):
        return False
    scan.add_number("phone", "phone.international", start, found.end())
    return True


def _international(scan: Scan, end: int) -> None:
    if end > scan.claimed:
        _international_at(scan, end - 9 if scan.text[end - 9] == 0x28 else end - 8)


def _layout(rule: str, pattern: re.Pattern[bytes], trigger: bytes, reach: int) -> Trigger:
    def confirm(scan: Scan, end: int) -> int | None:
        if end <= scan.claimed:
            return None
        found = pattern.search(scan.text, max(end - reach, scan.claimed), end + 24)
        if not found or found.start() >= end or not is_phone(found[1], least=10):
            return None
        if b"(" in found[1] or label_before(scan, found.start()) not in (*RULING_OUT, Label.SSN):
            scan.add_number("phone", rule, *found.span())
        return found.end()

    return Trigger(trigger, confirm, cost=8)


# From a label to its number: the rest of a field's name and its colon, or a few words.
_TO_NUMBER = re.compile(
    rb"""[\w -]{0,24}+\\*+["']\s?[:=](?:[\s\[{]|\\++n)*+(?:\\*+"(?:number"""
    rb"""|value)\\*+": ?)?\\*+["']?(?=[\d+(])"""
    rb"""|(?:[:=] ?\\*+"(?=[\d+(])|=\\*+"[a-z]{1,12}\\*+"|[^\d+("\\|]"""
    rb"""|\|(?!\\++[nr])|\((?![\d+])|\d:|\\++[nrt]){0,48}+(?=[\d+(])"""
)
_SOME_DIGITS = re.compile(
    rb"\d[\d ()./-]{6}"
)  # most labels have no number after them, which this shows soonest
# The label is all that stands there: the rest of its word, a filler, punctuation and markup.
_BESIDE = re.compile(rb"(?i)\w*+(?:[ _-]?(?:number|num|no|nr|is|value|type|str)\b|</?\w+>|\\++[nrt]|\W)*+")
_TO_NEXT = re.compile(
    rb"""\\*+["']?(?:,| or| oder| ou?| and| /|;)(?:\s|\\++n){0,24}+(?:\\*+["'])?(?=[\d+(])"""
)


def _phone_at(scan: Scan, start: int, *, plainly: bool) -> bool:
    found = _LABELLED.match(scan.text, start)
    if not found or not is_phone(number := found[1]) or _OPERATOR.match(scan.text, found.end()):
        return False
    if not number.isdigit():
        sure = plainly or not _SSN_LAYOUT.match(number)
    elif plainly:
        sure = number.strip(b"0") != b"" and not (len(number) == 10 and _TIMESTAMP.match(number))
    else:
        sure = len(number) in (10, 11) and not _TIMESTAMP.match(number)
    if sure:
        scan.add_number("phone", "phone.labelled", *found.span())
    return sure


def _number_at(scan: Scan, start: int, label: Label | None, *, near: bool) -> bool:
    if label is Label.PHONE or label is Label.CALL:
        return _phone_at(scan, start, plainly=near and label is Label.PHONE)
    if label is Label.SSN:
        return ssn_at(scan, start, label)
    return (label is Label.CARD or label is Label.CARD_NUMBER) and card_at(scan, start, label)


def _after_label(scan: Scan, end: int) -> int | None:
    """Reports the numbers that a label introduces, be they phone, card or social security numbers."""
    if not _SOME_DIGITS.search(scan.text, end, end + 160):
        return None
    if not (gap := _TO_NUMBER.match(scan.text, end)) or (start := gap.end()) < scan.claimed:
        return None
    if scan.text[start] == 0x2B and _international_at(scan, start):
        return scan.claimed
    label, near = label_before(scan, start), _BESIDE.fullmatch(scan.text, end, start) is not None
    while _number_at(scan, start, label, near=near) and (gap := _TO_NEXT.match(scan.text, scan.claimed)):
        start = gap.end()
    return start


_BEFORE_LABEL = re.compile(rb"[\d() .+-]{7,24}+")  # backwards


def _before_label(scan: Scan, end: int) -> None:
    """Reports a number that its label follows, as in a signature: `555 0199 (office)`."""
    left = scan.backwards(end, 40).lstrip(b")abcdefghijklmnopqrstuvwxyzCFMOT")
    label_at = end - min(end, 40) + len(left)
    number = left[: match_length(_BEFORE_LABEL, left)][::-1]
    start = label_at - len(number.lstrip(b" .-)"))
    if scan.claimed <= start < label_at and len(number.split()) > 1:
        _phone_at(scan, start, plainly=False)


_LABELS = "|".join(data.load("words.toml")["before_numbers"].splitlines())
_MAY_BE_NORTH_AMERICAN = rb"\d{3}(?:\)[ .-]{0,2}\d{3}[ .-]?|[ ./-]\d{3}[ .-])\d{4}"
_MAY_BE_NATIONAL = (
    rb"[^0-9.:-](?:00?[1-9]\d{0,3}(?:\) ?|[ /-])\d{3}|0[1-9]\d?[ .-]\d\d[ .-]\d\d[ .-]\d)|\(\d{2,4}\) ?\d{3}"
)

TRIGGERS = [
    Trigger(rb"\d[ -]\(?(?:[Oo]ffice|[Mm]obile|[Ff]ax|[Cc]ell|[Tt]el)(?:\)|\b)", _before_label),
    Trigger(rb"(?i)" + _LABELS.encode(), _after_label),
    Trigger(rb"\+[1-9 (][\d ()./-]{6}", _international),
    _layout("phone.north_american", _NORTH_AMERICAN, _MAY_BE_NORTH_AMERICAN, reach=19),
    _layout("phone.national", _NATIONAL, _MAY_BE_NATIONAL, reach=13),
]
