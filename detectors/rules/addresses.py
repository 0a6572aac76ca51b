"""Street addresses in free text: a house number with a street's name. A town alone is not one."""

import re

from detectors.scan import START, Scan, Trigger

_NAME = r"(?:[A-Z\xc3][A-Za-z\x80-\xff'.-]{0,24}+|\d{1,3}(?:st|nd|rd|th))"
_KINDS = (
    "Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Lane|Ln|Drive|Dr|Court|Ct|Region|Pl|Terrace|Parkway|Pkwy|Highway"
    "|Hwy|Way|Circle|Square|Crescent|Close|Trail|Plaza|Gardens|Grove|Alley|Mews"
)
_KINDS = f"{_KINDS}|STREET|AVENUE|AVE|ROAD|BLVD|LANE|DRIVE"
_UNIT = r"(?:\.?,? (?:Apt|Apartment|Suite|Ste|Unit|Floor|Fl|Flat|Room|#)\.? ?#?\w{1,6})?"
_TOWN = (
    rf"(?:\.?,? {{1,2}}{_NAME}(?: {_NAME}){{0,2}}(?:,? {{1,2}}[A-Z]{{2}})?,? {{1,2}}(?:\d{{5}}"
    rf"(?:-\d{{4}})?|[A-Z]{{1,2}}\d[A-Z\d]? ?\d[A-Z][A-Z\d])\b)?"
)
_POSTCODE = rf"(?:,? \d{{4,5}} {_NAME})?"
_HOUSE = r"\d{1,6}[A-Za-z]?"
_SUFFIXES = (
    r"stra\xc3\x9fe|strasse|str\.|gasse|allee|platz|weg|straat|laan|gracht|gatan|v\xc3\xa4gen|vej|veien|katu"
)
_FRENCH = r"[Rr]ue|[Aa]venue|[Bb]oulevard|[Cc]hemin|[Ii]mpasse|[Aa]ll\xc3\xa9e|[Qq]uai"
_LEADING = r"Calle|Avenida|Avda\.|Carrer|Paseo|Rua|Via|Viale|Piazza|Corso|Vicolo|ul\.|Jalan"
_PARTICLES = r"(?:(?:de|du|des|la|le|del|della|dei|di|da|do|dos|das|los|las) |[dl]'){0,2}"

_NOT_A_STREET = (
    r"(?!(?:[KMGT]i?B|Google|Hard|Flash|USB|Disk|Supreme|District"
    r"|High Court|Wall|The|In|A|One|Two|Per|And|To) )"
)
_ADDRESS = re.compile(
    START
    + (
        rf"(?<![\d$][.,:/-])(?<![$#])(?!(?:19|20)\d\d[,-])(?:{_HOUSE}(?:-\d{{1,4}})?,? {_NOT_A_STREET}"
        rf"(?:{_NAME} ){{1,4}}(?:{_KINDS})\b"
        rf"(?!-|(?<=St|Dr)\.? [A-Z][a-z]+\b(?<!Apt)(?<!Suite)(?<!Unit)(?!,"
        rf"| [A-Z]{{2}}\b))(?: [NS][EW]\b)?{_UNIT}{_TOWN}"
        rf"|{_HOUSE},? (?:{_FRENCH}) {_PARTICLES}{_NAME}(?: {_NAME}){{0,2}}{_POSTCODE}"
        rf"|(?:{_LEADING}) {_PARTICLES}{_NAME}(?: {_PARTICLES}{_NAME}){{0,2}},? \d{{1,3}}[A-Za-z]?\b"
        rf"(?![.:]\d){_POSTCODE}"
        rf"|(?:[A-Z\xc3][A-Za-z\x80-\xff-]{{2,30}}(?:{_SUFFIXES})|{_NAME} Stra"
        rf"(?:\xc3\x9f|ss)e) \d{{1,4}}[a-z]?\b{_POSTCODE}"
        rf"|P\.? ?O\.? Box \d{{1,6}}{_TOWN})"
    ).encode()
)
_HOUSE_NUMBER = re.compile(rb"\d")


def _address(scan: Scan, end: int) -> int | None:
    if not _HOUSE_NUMBER.search(scan.text, max(0, end - 64), end + 64):
        return None
    for found in _ADDRESS.finditer(scan.text, max(0, end - 64), end + 128):
        if found.start() < end <= found.end():
            scan.add("location", "location.street", *found.span())
            return found.end()
    return None


TRIGGERS = [
    Trigger(
        (
            rf"[A-Za-z\x80-\xff.] (?:{_KINDS})\b|\d,? (?:{_FRENCH}) |(?:{_LEADING}) [A-Zd\xc3]"
            rf"|(?:{_SUFFIXES}|Stra\xc3\x9fe|Strasse) \d|O\.? Box \d"
        ).encode(),
        _address,
        cost=25,
    )
]
