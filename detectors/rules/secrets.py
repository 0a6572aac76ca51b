"""Credentials that their own format or a fixed place gives away, most of them listed in data/secrets.toml."""

import re
from collections.abc import Callable
from functools import cache
from typing import Final

from detectors import credentials
from detectors.credentials import FORMATS, MAX_SECRET_BYTES, is_placeholder, is_sample
from detectors.scan import QUOTE, SPACE, START, Scan, Trigger

_compiled = cache(re.compile)  # on first use: most formats never occur, and start-up would pay for all

_BLANKED_OUT = re.compile(rb"(?i)x{8}|\*{3}|your[_-]|[_-]here\b|placeholder")
_BASE64_RUN = re.compile(rb"[+/](?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]*+,46esab;)")  # backwards


def _vendor(name: str, rest: str, prefix: str, trigger: str = "", reach: int = 0) -> Trigger:
    """The trigger for one prefix of an entry under `vendors`."""
    # Vendors lengthen their tokens, so whatever is joined to one belongs to it.
    pattern = START + f"{re.escape(prefix)}({rest})(?![A-Za-z0-9])(?:[_-]++[A-Za-z0-9]++)*+".encode()
    reach = reach or len(prefix)

    def confirm(scan: Scan, end: int) -> int | None:
        if prefix:
            found = _compiled(pattern).match(scan.text, end - reach, end + MAX_SECRET_BYTES)
        else:
            found = _compiled(pattern).search(scan.text, max(0, end - reach), end + 512)
        if not found:
            return None
        if not _BLANKED_OUT.match(found[1]) and not _BASE64_RUN.match(scan.backwards(found.start(), 80)):
            scan.add("secret", f"secret.{name}", *found.span())
        return found.end()

    return Trigger((trigger or re.escape(prefix)).encode(), confirm, cost=2 if prefix else 20)


_WORDS_ONLY = re.compile(r"\W*[A-Za-z_./()-]+\W*|\d+-\d+")
_CHECKS: Final[dict[str, Callable[[str], object]]] = {
    "password": credentials.is_password,
    "not_words": lambda value: credentials.is_password(value) and not _WORDS_ONLY.fullmatch(value),
    "token": credentials.is_token,
}
_SHORTHANDS: Final = {
    "{quote}": QUOTE.decode(),
    "{quoted}": rf"""{QUOTE.decode()}(?P<value>[^"'\\]{{1,256}}+)""",
    "{word}": rf"""(?:{QUOTE.decode()}|`|\*\*)?(?P<value>(?![,:}}\]-])[^\s"'`\\]{{1,256}}(?<![.,;)*]))""",
    "{token}": r"(?P<value>[\w.~+/=:-]{16,4096}(?<![.:]))",
}


def _place(rule: str, trigger: str, then: str, check: str) -> Trigger:
    """The trigger for an entry under `places`."""
    for shorthand, meaning in _SHORTHANDS.items():
        then = then.replace(shorthand, meaning)
    pattern, accepts = then.encode(), _CHECKS[check]

    def confirm(scan: Scan, end: int) -> int | None:
        found = _compiled(pattern).match(scan.text, end)
        if not found or not accepts(found["value"].decode(errors="replace")):
            return None
        scan.add("secret", f"secret.{rule}", *found.span("value"))
        return found.end()

    return Trigger(trigger.encode(), confirm, cost=60)


# A key's body may be split by line breaks, by a diff's signs or by the quotes of a list of lines.
_KEY_BODY = re.compile(
    rb"""(?:(?:[^A-Za-z0-9\\]|\\++[nrt"]?|(?:Proc-Type|DEK-Info|Version|Comment): [^\\"]{0,99}){0,200}+"""
    rb"[A-Za-z0-9+/=]{20,}+)++(?:\\++[nr][A-Za-z0-9+/]*+=++)?"
)
_KEY_END = re.compile(rb"(?:[^-]|-(?!----)){0,200}+-----END [A-Z0-9 ]{0,40}-----")


def _private_key(scan: Scan, end: int) -> int | None:
    start = scan.text.rfind(b"-----BEGIN", 0, end)
    if not (body := _KEY_BODY.match(scan.text, end)):
        return None
    stop = (_KEY_END.match(scan.text, body.end()) or body).end()
    scan.add_anywhere("secret", "secret.private_key", start, stop)
    return stop


_JWT = re.compile(
    rb"(?:%b|(?<=_))" % START + rb"eyJ[\w-]{8,}+(?P<parts>\.[\w-]*+\.[\w-]*+(?:\.[\w-]++\.[\w-]++)?)?"
)
_PAGING_KEY = re.compile(
    rb"""(?i)(?:cursor|(?:page|next|continuation|sync|progress"""
    rb"""|resume)[_-]?token|requestState)[\\"':= ]{1,20}\Z"""
)


def is_cursor(scan: Scan, start: int) -> bool:
    """Whether the value that starts here is one that a server hands out to be sent back."""
    return bool(_PAGING_KEY.search(scan.before(start, 48)))


def _jwt(scan: Scan, end: int) -> int | None:
    if not (found := _JWT.match(scan.text, end - 3)):
        return None
    if found["parts"] and len(found["parts"]) > 12 and not is_cursor(scan, end - 3):
        scan.add("secret", "secret.jwt", *found.span())
    return found.end()


# The password may hold any character but a quote. Digits before a slash are a port.
_URL_PASSWORD = re.compile(
    rb"""[^\s:/"\\\[]{0,128}+:(?!\d{1,5}[/?#,;]|/)(?P<password>(?:[^\s@"\\]{0,256}+@){1}"""
    rb"""(?:[^\s/?,@"\\]{0,256}+@){0,3})(?=[\w\[$<{/])"""
    rb"(?P<local>(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?::\d++)?+(?![\w.@-]|,\w))?"
)
_TEMPLATE = re.compile(r"[$<{\[%*]")


def _url_password(scan: Scan, end: int) -> None:
    if found := _URL_PASSWORD.match(scan.text, scan.text.rfind(b"://", 0, end) + 3):
        password = found["password"][:-1].decode(errors="replace")
        if password and not (_TEMPLATE.match(password) and is_placeholder(password)):
            span = found.start("password"), found.end("password") - 1
            scan.add("secret", "secret.connection_string", *span, sample=bool(found["local"]))


_BASIC = re.compile(rb"[\w+/-]{8,}+=*+")


def _basic(scan: Scan, end: int) -> int | None:
    found = _BASIC.match(scan.text, end)
    if found and (password := credentials.basic_password(found[0].decode())):
        scan.add("secret", "secret.authorization", *found.span(), sample=is_sample(password))
    return found.end() if found else None


_TO_COOKIES = re.compile(rb"""(?:%b|[\s:=>,\[]|\\++n|value\b){0,40}+""" % QUOTE)
_COOKIE = re.compile(
    rb"""(?P<name>[\w.$!~|-]{1,128}+)(?:=(?:\\++"(?=\w))?(?P<value>[^\s;,"'\\]*+))?"""
    rb"""(?:(?<=[A-Z]\w\w), [\w :-]{1,32}+)?(?:%b?[;,]%b{0,40}+%b?)?""" % (QUOTE, SPACE, QUOTE)
)
SESSION_COOKIE: Final = re.compile(FORMATS["cookies"]["session"], re.IGNORECASE)
_HARMLESS_COOKIE = re.compile(FORMATS["cookies"]["harmless"], re.IGNORECASE)


def _cookies(scan: Scan, end: int) -> int:
    """Reports each cookie of a header that may hold a session, and leaves settings such as `theme=dark`."""
    position = end + scan.length_of(_TO_COOKIES, end)
    while cookie := _COOKIE.match(scan.text, position):
        scan.spend(5)
        name, value = cookie["name"].decode(), (cookie["value"] or b"").decode(errors="replace")
        accepts = credentials.is_key if SESSION_COOKIE.search(name) else credentials.is_token
        if accepts(value) and "(" not in value and not _HARMLESS_COOKIE.fullmatch(name):
            scan.add("secret", "secret.cookie", *cookie.span("value"))
        position = cookie.end()
    return position


_DOCUMENT_BYTES: Final = 65_536
_SECRET_DATA = re.compile(rb"""(?:\\n *+|")(?:data|stringData)(?:\\*+")?: ?\{?((?:\\++[rn])*+ *+)""")
_ENTRY = rb"""%b(?:\\*+")?[\w.-]++(?:\\*+")?: ?%b?([^\s"'\\{]{4,}+)%b?(?:, (?!\\n)|,)?"""


def _kubernetes_secret(scan: Scan, end: int) -> None:
    """Reports every value of a Secret's `data`, which stands before or after its `kind`."""
    text = scan.text
    start = max(0, end - _DOCUMENT_BYTES)
    start = max(start, text.rfind(b"apiVersion", start, end))
    stop = text.find(b"apiVersion", end + 40, end + _DOCUMENT_BYTES)
    stop = stop if stop > 0 else min(len(text), end + _DOCUMENT_BYTES)
    scan.spend((stop - start) // 30)
    for mapping in _SECRET_DATA.finditer(text, start, stop):
        scan.spend(300)
        entry, position = re.compile(_ENTRY % (re.escape(mapping[1]), QUOTE, QUOTE)), mapping.start(1)
        while found := entry.match(text, position, stop):
            if not is_placeholder(found[1].decode(errors="replace")):
                scan.add_anywhere("secret", "secret.kubernetes", *found.span(1))
            position = found.end()


TRIGGERS = [
    *(
        _vendor(name, entry["rest"], prefix, entry.get("trigger", ""), entry.get("reach", 0))
        for name, entry in FORMATS["vendors"].items()
        for prefix in entry.get("prefixes", "").split(" ")
    ),
    *(_place(**entry) for entry in FORMATS["places"]),
    Trigger(rb"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----", _private_key, cost=20),
    Trigger(rb"eyJ", _jwt, cost=20),
    Trigger(rb'://[^\s:/"\\]*:[^\s@"\\]+@', _url_password, cost=10),
    Trigger(rb"(?i)basic ", _basic),
    Trigger(rb"""(?i)cookies?(?:\\*["'])?(?: ?[:=]|,)|--cookie |curl [^\\]* -b """, _cookies),
    Trigger(rb"""kind(?:\\*")?: ?(?:\\*")?Secret\b""", _kubernetes_secret),
]
