"""Reads where a call is sending, as the receiving tool would. What could be read two ways is unreadable."""

import html
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import unquote

import orjson

from gateway.protocol.jsontext import get
from schemas.globs import Globs

MAX_DESTINATIONS: Final = 1000
MAX_VALUES: Final = 5000  # remembered from one message
MAX_CHARACTERS: Final = 2048  # of one destination

_ALWAYS: Final = ("to", "cc", "bcc")  # these count at the top, and beside any that is declared
_DESCRIBES: Final = ("name", "displayname", "display_name", "type", "role")  # keys beside an address
_HOST: Final = r"[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63}){0,20}"
# No `%`, `!` or quotes before the `@`, with which a mail server may route elsewhere.
_ADDRESS: Final = re.compile(rf"[\w.+'-]{{1,64}}@{_HOST}", re.A | re.I)
_NAMED: Final = re.compile(r'(?:"([^"\\]*)"|([^"<>():\\]*?)) *<([^<>]*)>')
_ITEM: Final = re.compile(r'(?:"[^"]*"|[^,;])++')
_URL: Final = re.compile(
    rf"(?:([a-z][a-z0-9+.-]*)://(?:[\w.%:+-]*@)?|//)?({_HOST})\.?(?::(\d{{1,5}}))?(/[^?#\\]*)?(\?[^#]*)?(?:#.*)?",
    re.A | re.I,
)
_BARE_HOST: Final = re.compile(r"[\w.*-]*\.[a-z]{2,}\.?(?:[:/?#]|$)", re.A | re.I)
# Where a link begins: any scheme, `//`, `www.`, a name under a common domain, or any host with a path.
_LINK: Final = re.compile(
    r"(?=((?:(?<![a-z0-9+])(?:[a-z][a-z0-9+]{1,15}:[/\\]{2}|https?:)|(?<![\w:/])//[\w-]{1,63}\.|(?<![\w@./-])"
    r"(?:www\.|(?:[\w-]{1,63}\.){1,8}(?:com|net|org|io|co|ai|app|dev|xyz|info|me|ly|ru|cn)(?![\w@-])"
    r"|(?:[\w-]{1,63}\.){1,8}(?!js/)[a-z]{2,24}[/?][\w?]|\d{1,3}(?:\.\d{1,3}){3}/[a-z?]))"
    rf'(?:(?!\]\()[^\s<>"]){{0,{MAX_CHARACTERS}}}))',
    re.I,
)
# In HTML, CSS and Markdown a link runs to its closing mark, past the spaces and quotes that end one in prose.
_MARKED_UP: Final = re.compile(
    r"""(?:\b(?:src|href|action|background|poster|data)\s*+=|\burl\()\s*+(?="([^"]*)|'([^']*)|([^\s>)]{1,100}))"""
    r"|\]\(\s*+(?=<([^<>]*))",
    re.I,
)
_ABSOLUTE: Final = re.compile(r"[\x00- ]*+((?:https?:|[/\\]{2}).*)", re.I)
# The start of a URI that names no host: its scheme is not the web's, and a plain word follows, if anything.
_OWN_URI: Final = re.compile(
    r"^(?!(?:https?|ftps?|wss?|mailto):)[a-z][a-z0-9+.-]*:(?://[\w-]*(?=[/?#]|$)|(?![/\\]{2}))", re.A | re.I
)
_USUAL_PORTS: Final = {("http", "80"), ("https", "443")}


class Destination(NamedTuple):
    kind: Literal["address", "url", "name", "unreadable"]
    text: str  # in one spelling; of a URL, what follows its scheme
    scheme: str = ""

    @property
    def broadly(self) -> str:
        """What a person allows: a URL's whole site, and anything else as it is."""
        return f"//{self.text.split('/')[2]}/" if self.kind == "url" else self.text


def of_call(arguments: Any, declared: Sequence[str], schema: Any = None) -> list[Destination]:
    """What the declared arguments name, and every link in any argument.

    A call may name nowhere only if the tool's schema has those arguments and requires none of them.
    """
    holders = {"", *(name[: name.rfind(".") + 1] for name in declared)}
    paths = {name.lower() for name in (*declared, *(holder + name for holder in holders for name in _ALWAYS))}
    values = (value for path in sorted(paths) for value in _at(arguments, path.split(".")))
    named = list(islice((it for value in values for it in _read(value)), MAX_DESTINATIONS))
    if not named and not _are_optional({name.partition(".")[0] for name in declared}, schema):
        named = [Destination("unreadable", "(none is named)")]
    return _with_links(named, arguments)


def _with_links(named: Sequence[Destination], value: Any) -> list[Destination]:
    linked = (link for text in texts_in(value) for link in _links(text))
    found = [*named, *islice(linked, MAX_DESTINATIONS)]
    if len(found) >= MAX_DESTINATIONS:
        return [Destination("unreadable", "(too many)")]
    return list(dict.fromkeys(found))


def of_request(uris: Sequence[Any], arguments: Any) -> list[Destination]:
    """Where a server might turn to serve these resources, or a prompt or a completion with these arguments.

    A URI such as `ticket://7` or `file:///a` is the server's own, though it may hold another inside it.
    """
    spellings = [(uri, unquote(uri)) if _OWN_URI.match(uri) else (uri,) for uri in map(str, uris)]
    texts = [_OWN_URI.sub(" ", each) for spelt in spellings for each in spelt]
    unclear = [it for it in texts if not it.startswith(" ") and not _URL.fullmatch(it)]
    return _with_links([Destination("unreadable", it[:MAX_CHARACTERS]) for it in unclear], [texts, arguments])


def whole_values(value: Any) -> Iterator[str]:
    """Each field whose whole value could be one destination."""
    for text in texts_in(value, everything=False):
        if len(text) <= MAX_CHARACTERS and "<" not in text and len(found := list(_read(text))) == 1:
            yield from (it.text for it in found if it.kind != "unreadable")


def mentioned(value: Any) -> set[str] | None:
    """Every destination that a server could take from these values, or None if there are too many."""
    found = list(islice((it for text in texts_in(value) for it in _within(text)), MAX_VALUES))
    readable = {name for it in found if it.kind != "unreadable" for name in (it.text, it.broadly)}
    return readable if len(found) < MAX_VALUES else None


def _within(text: str) -> Iterator[Destination]:
    yield from _read(text) if len(text) <= MAX_CHARACTERS else ()
    yield from _links(text)
    for address in _ADDRESS.finditer(text) if "@" in text else ():
        yield Destination("address", address[0].lower().lstrip("'"))


def texts_in(value: Any, everything: bool = True) -> Iterator[str]:
    """Each text and whole number, at any depth and in JSON inside a text. `everything` adds keys."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            with suppress(ValueError):
                text, value = value, orjson.loads(value)
                yield from [text] * everything  # a repeated key could hide something from the parser
        if isinstance(value, dict):
            pending += [key for key in value if everything and ("." in key or ":" in key)]
        if isinstance(value, dict | list):
            pending += reversed(value.values() if isinstance(value, dict) else value)
        elif type(value) in (str, int):
            yield str(value)


def _are_optional(names: set[str], schema: Any) -> bool:
    inputs, required = get(schema, "properties"), get(schema, "required") or []
    is_described = isinstance(inputs, dict) and isinstance(required, list)
    return is_described and all(name in inputs and name not in required for name in names)


def _at(value: Any, path: Sequence[str]) -> Iterator[Any]:
    """The values at a path, through lists, and with keys in any letter case, as some servers read them."""
    if not path:
        yield value
    elif isinstance(value, list):
        yield from (found for item in value for found in _at(item, path))
    elif isinstance(value, dict):
        inner = (item for key, item in value.items() if key.casefold() == path[0])
        yield from (found for item in inner for found in _at(item, path[1:]))


def _read(value: Any) -> Iterator[Destination]:
    if isinstance(value, list):
        yield from (found for item in value for found in _read(item))
    elif isinstance(value, dict):
        has_address = "@" in str(value)
        for key, item in value.items():
            if "@" in key:
                yield from _read(key)
            if not (has_address and key.lower() in _DESCRIBES and "@" not in str(item)):
                yield from _read(item)
    elif type(value) in (str, int) and str(value).strip(" \r\n").isprintable():
        for match in _ITEM.finditer(str(value).strip(" \r\n")):
            item = match[0].strip()
            is_list = "<" not in item and ("@" in item or "://" in item)
            yield from map(_one, item.split() if is_list or not item else [item])
    elif value is not None:
        yield Destination("unreadable", str(value)[:MAX_CHARACTERS])


def _one(text: str) -> Destination:
    if len(text) > MAX_CHARACTERS:
        return Destination("unreadable", text[:MAX_CHARACTERS])
    named = _NAMED.fullmatch(text) if text.endswith(">") else None
    shown, address = (named[1] or named[2] or "", named[3].strip()) if named else ("", text)
    if _ADDRESS.fullmatch(address) and ("@" not in shown or shown.lower() == address.lower()):
        return Destination("address", address.lower())
    if "//" in text or _BARE_HOST.match(text):
        url = _url(text)
        # A mail tool would read a URL with an address in its path as that address.
        return Destination("unreadable", text) if re.search(r"@[\w-]+\.[a-z]", url.text, re.I) else url
    if re.search(r'.@|[<>"\\]', text):
        return Destination("unreadable", text)
    return Destination("name", text.encode().lower().decode())  # ASCII letters only: `K` is not a kelvin sign


def _url(text: str) -> Destination:
    match = _URL.fullmatch(text) if text.isprintable() else None
    if not match or re.search(r"(?:^|[/\\])\.\.(?:[/\\;]|$)", unquote(unquote(match[4] or ""))):
        return Destination("unreadable", text)
    scheme, host, port, path, query = match.groups("")
    port = "" if not port or (scheme.lower(), port) in _USUAL_PORTS else f":{port}"
    return Destination("url", f"//{host.lower()}{port}{path or '/'}{query}", scheme.lower())


def _links(text: str) -> Iterator[Destination]:
    for marked in _MARKED_UP.finditer(text) if "=" in text or "(" in text else ():
        value = re.sub(r"[\t\r\n]", "", html.unescape("".join(marked.groups(""))))  # as a browser does
        if absolute := _ABSOLUTE.match(value):
            yield _url(absolute[1].rstrip()[:MAX_CHARACTERS])
    text = html.unescape(text) if re.search(r"&#|&\w+;", text) else text
    for link in _LINK.finditer(text) if "." in text or ":" in text else ():
        written = link[1].rstrip(".,;:!?'`*_)]}")
        yield _url(written) if len(link[1]) < MAX_CHARACTERS else Destination("unreadable", written)


class Listed:
    """The policy's `known_destinations`. A `*` in a URL's host stays within the host."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._all = "*" in patterns
        urls = [it for it in patterns if "://" in it or ("@" not in it and _BARE_HOST.match(it))]
        others = [it.lower() for it in patterns if it not in urls]
        self._addresses = Globs.of(it for it in others if "@" in it[1:])
        self._names = [it for it in others if "@" not in it[1:]]
        self._name_globs = Globs.of(self._names)
        self._sites = []
        for url in urls:
            scheme, _, rest = url.lower().partition("://") if "://" in url else ("", "", url.lower())
            host, path = rest.partition("/")[0], "/" + url.split("://")[-1].partition("/")[2]
            host = host.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
            self._sites.append(
                (scheme, Globs.of([host]), ":" in host, Globs.of(["*" if path == "/" else path]))
            )

    def __contains__(self, destination: Destination) -> bool:
        kind, text, scheme = destination
        if kind == "unreadable" or self._all:
            return kind != "unreadable"
        if kind == "address":
            return text in self._addresses
        if kind == "name":  # after a space, a second name could hide under a `*`
            return text in (self._names if " " in text else self._name_globs)
        host, _, path = text[2:].partition("/")
        return any(
            (not (scheme and listed) or scheme == listed)
            and host in hosts
            and has_port == (":" in host)
            and (f"/{path}" in paths or f"/{path.partition('?')[0]}" in paths)
            for listed, hosts, has_port, paths in self._sites
        )
