"""Email and IP addresses."""

import ipaddress
import re

from detectors.finding import Finding
from detectors.scan import START, Scan, Trigger, match_length

_LETTER = (
    rb"[\xc3-\xdf][\x80-\xbf]"  # alphabets beyond ASCII; scripts without spaces would swallow their text
)
_FILE_TYPES = (
    rb"png|jpe?g|gif|svg|webp|avif|ico|css|m?js|[tj]sx|ts|json|html|txt|ya?ml|toml|lock|whl|t?gz"
    rb"|service|socket|timer|target|mount|slice|patch"
)
# A file may be named after an address. Protocols' names, calls and remote paths only look like one.
_DOMAIN = re.compile(
    rb"(?!(?:open|lib)ssh\.)(?>(?:[A-Za-z0-9-]++\.|(?:[A-Za-z0-9-]|%b){1,63}+\.){1,8}(?!(?:%b)\b)"
    rb"(?:xn--[a-z0-9-]{2,30}|[a-z]{2,24}+|[A-Z][A-Za-z]{1,23}+|(?:%b){2,12})(?!\d))"
    rb"(?!\((?![A-Z]|mailto)|:[/~])" % (_LETTER, _FILE_TYPES, _LETTER)
)
# Read backwards from the @. Not a login: git's, one in a URL, or one after ssh.
_LOCAL_PART = re.compile(
    rb"(?!(?:tig|gh)(?![\w.+%-]))(?:[\w.+%-]++|'(?=[A-Za-z])|[\x80-\xbf][\xc3-\xdf])++"
    rb"(?!(?::[\w.%+-]*+)?//:| (?:hss|ptfs)\b)"
)
_COLOUR = re.compile(rb"\d\d?m")  # the end of a terminal's code whose escape character was lost
_BEFORE_COLOUR = frozenset(b"[;")
_PUNCTUATION = frozenset(b".+-%'")


def _email(scan: Scan, end: int) -> None:
    text, at = scan.text, end - 2
    domain = _DOMAIN.match(text, at + 1, at + 256)
    if not (domain and (local := _LOCAL_PART.match(scan.backwards(at, 96)))):
        return
    start = at - local.end()
    if (before := text[start - 1]) == 0x5C and text[start] in b"nrtbf":  # that letter belongs to an escape
        start += 1
    elif before in _BEFORE_COLOUR and (colour := _COLOUR.match(text, start, at - 1)):
        start = colour.end()
    while text[start] in _PUNCTUATION:
        start += 1
    if start < at:
        stop = domain.end()  # the commonest finding, and it holds no escape for `add` to read
        scan.keep(Finding("email", "email.address", start, stop, text[start:stop].decode("utf-8", "replace")))


_SPELLED_OUT = re.compile(
    START
    + rb"[\w.+-]{1,64}+ ?[\[({]at[\])}] ?(?:[\w-]{1,63}+(?:\.| ?[\[({]dot[\])}] ?| dot )){1,4}[a-z]{2,24}\b",
    re.IGNORECASE,
)


def _spelled_out_email(scan: Scan, end: int) -> None:
    if found := _SPELLED_OUT.search(scan.text, max(0, end - 70), end + 128):
        scan.add_anywhere("email", "email.spelled_out", *found.span())


_OCTET = rb"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_IPV4 = re.compile(rb"(?:%b\.){3}%b(?![A-Za-z\d]|\.\d|-(?:[a-z]|\d{1,3}(?![\d.])))" % (_OCTET, _OCTET))
_DOTTED = re.compile(rb"[\d.]*\d")
# Backwards: a version's or a section's label, or a product's name joined to its number.
_VERSION_LABEL = re.compile(
    rb"[a-z](?!\\)|==|=[<>~]|[\^~]|/[a-z]++(?![a-z./:])|-[a-z]{3,}+(?![a-z.])"
    rb"""|[\s\\"':=(>]{0,8}+(?:s?noisrev|rev\b|\.rev\b|v\b|esaeler|dliub|noisiver"""
    rb"""|erawmrif|swodniw|lenrek|xunil|noitces|esualc|dio\b|\xa7\xc2)""",
    re.IGNORECASE,
)
_ADDRESS_LABEL = re.compile(
    rb"(?i)ip\b|ip_|ipv4|addr|host|server|client|dns|gateway|proxy"
    rb"|remote|from|ping|//|@|resolv|source|connect"
)
_RESOLVERS = (b"1.1.1.1", b"8.8.8.8", b"8.8.4.4", b"9.9.9.9")


def _ipv4(scan: Scan, end: int) -> None:
    start = end - match_length(_DOTTED, scan.backwards(end, 24))
    found = _IPV4.match(scan.text, start)
    if not found or _VERSION_LABEL.match(scan.backwards(start, 24)):
        return
    # Four single digits are more often a version.
    if found.end() - start > 7 or found[0] in _RESOLVERS or _ADDRESS_LABEL.search(scan.before(start, 32)):
        scan.add("ip_address", "ip_address.v4", start, found.end())


_IPV6 = re.compile(
    START + rb"(?:[0-9a-fA-F]{1,4}|:(?=:))(?::[0-9a-fA-F]{0,4}){1,7}(?:(?:\.\d{1,3}){3})?"
    rb"(?!\w|:(?!\d{2,5}\b(?!:)|\s))"
)
_HEX_AND_COLONS = re.compile(rb"[0-9a-fA-F:]*")


def _ipv6(scan: Scan, end: int) -> int | None:
    start = end - match_length(_HEX_AND_COLONS, scan.backwards(end, 48))
    if not (found := _IPV6.search(scan.text, start, end + 48)):
        return None
    try:
        ipaddress.IPv6Address(found[0].decode())
    except ValueError:
        return found.end()
    # Slices, scoped names and hardware addresses have only short groups, or no digit.
    groups = found[0].split(b":")
    if any(len(group) == 4 and not group.isalpha() for group in groups) and (
        sum(map(bool, groups)) > 2 or (len(groups[0]) == 4 and groups[0][:1] in b"2fF")
    ):
        scan.add("ip_address", "ip_address.v6", *found.span())
    return found.end()


TRIGGERS = [
    Trigger(rb"@[A-Za-z0-9\xc3-\xdf]", _email),
    Trigger(rb"(?i)[\[({]at[\])}]", _spelled_out_email, cost=25),
    Trigger(rb"\d\.\d{1,3}\.\d{1,3}\.\d", _ipv4),
    Trigger(rb"\d[0-9a-fA-F]{0,3}::|::[0-9a-fA-F]{0,3}\d|(?::[0-9a-fA-F]{1,4}){4}:", _ipv6, cost=18),
]
