"""The headers that mirror a request's body (Streamable HTTP, and SEP-2243)."""

import base64
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from gateway.protocol.jsontext import get
from gateway.refusal import HEADER_MISMATCH, Refusal, bad_request

PARAM = "mcp-param-"
_PREFIX, _SUFFIX = "=?base64?", "?="
_PLAIN = re.compile(r"(?:[\x21-\x7e](?:[\x20-\x7e\t]*[\x21-\x7e])?)?")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_DECIMAL = re.compile(r"-?[0-9]{1,40}(?:\.[0-9]{1,40})?")

# A tool's mirrored arguments: each header's name in lower case, and the keys that lead to its argument.
Declared = Mapping[str, tuple[str, ...]]


def mismatch(reason: str, rule: str = "header.mismatch") -> Refusal:
    return bad_request(rule, reason, HEADER_MISMATCH)


def _is_wrapped(value: str) -> bool:
    return value.startswith(_PREFIX) and value[len(_PREFIX) :].endswith(_SUFFIX)


def decode(name: str, value: str) -> str:
    if not _PLAIN.fullmatch(value):
        raise mismatch(f"the {name} header holds characters that must be sent in Base64", "header.malformed")
    if not _is_wrapped(value):
        return value
    try:
        return base64.b64decode(value[len(_PREFIX) : -len(_SUFFIX)], validate=True).decode()
    except ValueError:
        raise mismatch(f"the {name} header is not valid Base64 of UTF-8", "header.malformed") from None


def encode(value: str) -> str:
    if _PLAIN.fullmatch(value) and not _is_wrapped(value):
        return value
    return f"{_PREFIX}{base64.b64encode(value.encode()).decode()}{_SUFFIX}"


def declared_by(input_schema: Any) -> Declared:
    """Annotations count only where `properties` keys alone lead to them."""

    def walk(schema: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
        name, properties = get(schema, "x-mcp-header"), get(schema, "properties")
        if path and isinstance(name, str) and _TOKEN.fullmatch(name):
            yield PARAM + name.lower(), path
        if isinstance(properties, dict):
            for key, child in properties.items():
                yield from walk(child, (*path, key))

    return dict(walk(input_schema, ()))


def _text(argument: Any) -> str | None:
    """None for what has no header: null, lists and objects."""
    if isinstance(argument, bool):
        return "true" if argument else "false"
    if isinstance(argument, float) and argument.is_integer():
        return str(int(Decimal(str(argument))))
    return str(argument) if isinstance(argument, str | int | float) else None


def _equal(header: str, argument: Any) -> bool:
    if type(argument) in (int, float) and _DECIMAL.fullmatch(header):
        return Decimal(header) == Decimal(str(argument))
    return header == _text(argument)


def first_unequal(declared: Declared, sent: Mapping[str, str], arguments: Any) -> str | None:
    """The first declared header that was sent, decoded, with another value than its argument's."""
    for name, path in declared.items():
        if name in sent and not _equal(sent[name], get(arguments, *path)):
            return name
    return None


def first_missing(declared: Declared, sent: Mapping[str, str], arguments: Any) -> str | None:
    for name, path in declared.items():
        if name not in sent and _text(get(arguments, *path)) is not None:
            return name
    return None


def build(declared: Declared, arguments: Any) -> dict[str, str]:
    texts = {name: _text(get(arguments, *path)) for name, path in declared.items()}
    return {name: text for name, text in texts.items() if text is not None}
