"""Credentials that show what they are: vendors' token formats, keys, JWTs and passwords in URLs."""

import base64
import re
from typing import Final

from detectors import data
from detectors.scan import SPACE, START, Scan, Trigger

MAX_SECRET_BYTES: Final = 16_384

_STANDS_IN = re.compile(rb"(?i)x{8}|\*{3}|your[_-]|[_-]here\b|placeholder")


def _vendor(name: str, rest: str, prefix: str, trigger: str = "", reach: int = 0) -> Trigger:
    """The trigger for one prefix of an entry of data/vendors.toml."""
    pattern = re.compile(START + f"{re.escape(prefix)}({rest})(?![A-Za-z0-9])".encode())
    reach = reach or len(prefix)

    def confirm(scan: Scan, end: int) -> int | None:
        if prefix:
            found = pattern.match(scan.text, end - reach, end + MAX_SECRET_BYTES)
        else:
            found = pattern.search(scan.text, max(0, end - reach), end + 256)
        if found and not _STANDS_IN.match(found[1]) and not _in_base64(scan, found.start()):
            scan.add("secret", f"secret.{name}", *found.span())
        return found.end() if found else None

    return Trigger((trigger or re.escape(prefix)).encode(), confirm)


_BASE64_RUN = re.compile(rb"[+/](?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]*+,46esab;)")


def _in_base64(scan: Scan, start: int) -> bool:
    return scan.text[start - 1] in b"+/" and bool(_BASE64_RUN.match(scan.backwards(start, 80)))


# A key's body may be split by line breaks, by a diff's signs or by the quotes of a list of lines.
_KEY_BODY = re.compile(
    rb"""(?:(?:[^A-Za-z0-9\\]|\\++[nrt"]?|(?:Proc-Type|DEK-Info|Version|Comment): [^\\"]{0,99}){0,200}+"""
    rb"[A-Za-z0-9+/=]{20,}+)++"
)
_KEY_END = re.compile(rb"(?:[^-]|-(?!----)){0,200}+-----END [A-Z0-9 ]{0,40}-----")


def _private_key(scan: Scan, end: int) -> int | None:
    start = scan.text.rfind(b"-----BEGIN", 0, end)
    if not (body := _KEY_BODY.match(scan.text, end)):
        return None
    stop = (_KEY_END.match(scan.text, body.end()) or body).end()
    scan.add_anywhere("secret", "secret.private_key", start, stop)
    return stop


_JWT = re.compile(START + rb"eyJ[\w-]{8,}+(?P<parts>\.[\w-]*+\.[\w-]*+(?:\.[\w-]++\.[\w-]++)?)?")
_PAGING_KEY = re.compile(
    rb"""(?i)(?:cursor|(?:page|next|continuation|sync|progress"""
    rb"""|resume)[_-]?token|requestState)[\\"':= ]{1,20}\Z"""
)


def _jwt(scan: Scan, end: int) -> int | None:
    if not (found := _JWT.match(scan.text, end - 3)):
        return None
    signed = found["parts"] and len(found["parts"]) > 12
    if signed and not _PAGING_KEY.search(scan.before(end - 3, 48)):
        scan.add("secret", "secret.jwt", *found.span())
    return found.end()


_PLACEHOLDER = re.compile(
    r"(?i)\$\{|\$\(|\$[a-z_]+\Z|\{\w*\}|\{\{|%\(|%s\Z|%\w+%\Z|<.*>\Z"
    r"|\[.*\]\Z|\[CUSTOMS-|customs1\.|customs-redacted"
    r"|[*•x#.…_-]+\Z|.*(?:\*{3}|x{6}|\.{3}|…|redacted|placeholder"
    r"|[_ -]here\Z)|(?:your|my|some|enter|insert)[_ -]"
    r"|(?:my|your|the|new|old|user|db)?_?(?:pass(?:wd|word|phrase)?|pwd|secret|token|(?:api_?)?key)\Z"
    r"|(?:null|none|nil|true|false|undefined|unknown|n/a|str|string|text"
    r"|hidden|masked|required|optional|empty)\Z"
)


def is_placeholder(value: str) -> bool:
    """Whether the value only shows where a credential would go."""
    return bool(_PLACEHOLDER.match(value, 0, 200))


_URL_PASSWORD = re.compile(rb"""[^\s:/@"\\]{0,128}+:((?:[^\s/@"\\]{1,256}+@){1,4})(?=[\w\[])""")


def _url_password(scan: Scan, end: int) -> None:
    found = _URL_PASSWORD.match(scan.text, scan.text.rfind(b"://", 0, end) + 3)
    if found and not re.match(rb"\d{1,5}[?#,;]|[$<{\[%*]", found[1]):
        scan.add("secret", "secret.connection_string", found.start(1), found.end(1) - 1)


_AUTHORIZATION = re.compile(SPACE + rb"?([\w.~+/-]{8,}+=*+)")


def _authorization(scan: Scan, end: int) -> int | None:
    if not (found := _AUTHORIZATION.match(scan.text, end)):
        return None
    token = found[1]
    if scan.before(end, 6).lower() == b"basic ":
        pair = base64.b64decode(
            token.partition(b"=")[0][: len(token.rstrip(b"=")) // 4 * 4].translate(_STANDARD)
        )
        real = b":" in pair and pair.isascii() and pair.decode().isprintable()
    else:
        real = len(token) >= 16 and looks_random(token.decode()) and not is_placeholder(token.decode())
    if real and not token.startswith(b"eyJ"):
        scan.add("secret", "secret.authorization", found.start(1), found.start(1) + len(token.rstrip(b".")))
    return found.end()


_STANDARD = bytes.maketrans(b"-_.~", b"+///")
_TRANSITION = re.compile(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z][a-z]?[A-Z]")


def looks_random(value: str) -> bool:
    """Whether the value mixes letters and digits as generated keys do, and joined words do not."""
    return len(_TRANSITION.findall(value, 0, 200)) >= 2 or (len(value) > 11 and value[-6:].isdigit())


_SPOKEN = re.compile(rb"""(?:\\*+["'`]|\*\*)?([^\s"'`\\]{6,256}+)""")
_WORDS_ONLY = re.compile(rb"[^\w]*[A-Za-z_./()-]+[^\w]*|\d+-\d+")


def _spoken(scan: Scan, end: int) -> None:
    """Reports the value after `password is`, or after a command's option."""
    found = _SPOKEN.match(scan.text, end)
    value = found[1].rstrip(b".,;)*") if found and found[1][0] not in b",:}]-" else b""
    if (
        found
        and value
        and not _WORDS_ONLY.fullmatch(value)
        and not is_placeholder(value.decode(errors="replace"))
    ):
        scan.add("secret", "secret.labelled", found.start(1), found.start(1) + len(value))


TRIGGERS = [
    *(
        _vendor(name, entry["rest"], prefix, entry.get("trigger", ""), entry.get("reach", 0))
        for name, entry in data.load("vendors.toml")["vendors"].items()
        for prefix in entry.get("prefixes", "").split(" ")
    ),
    Trigger(rb"(?i)pass(?:word|phrase|code) (?:is|was):? |--(?:password|token|api-key|secret) ", _spoken),
    Trigger(rb"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----", _private_key),
    Trigger(rb"eyJ", _jwt),
    Trigger(rb'://[^\s:/@"\\]*:[^\s/@"\\]+@', _url_password),
    Trigger(rb"(?i)bearer |basic |authorization: token ", _authorization),
]
