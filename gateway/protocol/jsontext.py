"""Reads JSON, and edits it so that every other value keeps its exact text.

A parsed value is only ever a view: numbers lose their spelling in it, so what is forwarded is always the
original bytes, spliced.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import msgspec
import orjson

Path = tuple[str | int, ...]
Span = tuple[int, int]
Edits = dict[Path, bytes]  # the JSON text to put at each path

# An object whose values are left as their exact text, beside any that have been put in since.
Members = dict[str, Any]

encode = msgspec.json.Encoder().encode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_listed = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
_decode_parts = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode
_ORJSON_DEPTH = 254
_BLOCK_BYTES = 256 * 1024
_BACKSLASHES = re.compile(rb"\\*")
_GAP = re.compile(r"[ \t\r\n,:]*")
_scan_value = json.JSONDecoder(parse_int=str).raw_decode


class DuplicateKey(ValueError):
    pass


class TooDeep(ValueError):
    pass


def has_more_values(raw: bytes, limit: int) -> bool:
    """Whether JSON text holds more values than the limit, found out without building any of them."""
    count, in_string, start = 0, False, 0
    while start < len(raw) and len(raw) - start > limit - count >= 0:
        end = _BACKSLASHES.match(raw, start + _BLOCK_BYTES - 1).end() + 1  # type: ignore[union-attr]
        pieces = raw[start:end].replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[in_string::2])
        count += outside.count(b",") + outside.count(b"[") + outside.count(b"{")
        in_string, start = in_string ^ (len(pieces) % 2 == 0), end
    return count > limit


def parse_strictly(raw: bytes, max_depth: int) -> Any:
    """Refuses whatever two parsers might read differently."""
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise TooDeep from None
        raise ValueError(f"{error.msg}, at byte {error.pos}") from None
    padded = value
    if raw.count(b"{") + raw.count(b"[") > max_depth:
        # orjson will not write past a fixed depth, so padding up to it makes that our depth check.
        for _ in range(_ORJSON_DEPTH - max_depth):
            padded = [padded]
    try:
        rewritten = orjson.dumps(padded)
    except orjson.JSONEncodeError:
        raise TooDeep from None
    # A member that a later one overwrote takes its key's quotes with it.
    is_doubtful = rewritten != raw and (rewritten.count(b'"') != raw.count(b'"') or b"\\u0022" in raw)
    if is_doubtful and _delimiters(rewritten) != _delimiters(raw):
        raise DuplicateKey
    return value


def _delimiters(raw: bytes) -> int:
    return raw.count(b'"') - raw.replace(b"\\\\", b"").count(b'\\"')


def parse_tolerantly(raw: bytes) -> Any:
    """Also takes what the official clients do: NaN, huge numbers, lone surrogates and invalid UTF-8."""
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError:
        try:
            return json.loads(raw.decode(errors="replace"))
        except RecursionError:
            raise TooDeep from None


class _Outline(TypedDict, total=False):
    id: Any
    method: Any
    params: Any
    error: Any
    result: dict[str, msgspec.Raw]


def parse_outline(raw: bytes) -> Any:
    """A large reply, with its structured output and the text of its blocks checked but left unparsed.

    Nothing reads those as values. Building them would hold the interpreter for up to 10 ms a megabyte, and
    take many times their size in memory.
    """
    try:
        reply: Any = msgspec.json.decode(raw, type=_Outline)
        result = reply.get("result", {})
        for key in result.keys() - {"structuredContent"}:
            if key in ("content", "contents"):
                blocks = msgspec.json.decode(result[key], type=list[dict[str, msgspec.Raw]])
                result[key] = [_parse_all_but("text", block) for block in blocks]
            else:
                result[key] = parse_tolerantly(bytes(result[key]))
    except (ValueError, RecursionError):
        return parse_tolerantly(raw)
    return reply


def _parse_all_but(left: str, members: dict[str, msgspec.Raw]) -> dict[str, Any]:
    return {key: text if key == left else parse_tolerantly(bytes(text)) for key, text in members.items()}


def members(value: Any) -> Members:
    """An object taken apart one level, from its text or from a dict. Anything else has no members."""
    if not isinstance(value, bytes | msgspec.Raw):
        return dict(value) if isinstance(value, dict) else {}
    try:
        return _decode_members(value)
    except (ValueError, RecursionError):
        whole = parse_tolerantly(raw := bytes(value))
    paths: list[Path] = [(key,) for key in whole] if isinstance(whole, dict) else []
    return {str(path[0]): msgspec.Raw(raw[start:end]) for path, (start, end) in locate(raw, paths)}


def listed_members(value: Any) -> list[Members]:
    """Each object of an array, taken apart one level."""
    try:
        return _decode_listed(value) if value else []
    except (ValueError, RecursionError):
        return (
            list(filter(None, map(members, items(bytes(value))))) if isinstance(parsed(value), list) else []
        )


def parsed(member: Any) -> Any:
    return parse_tolerantly(bytes(member)) if isinstance(member, msgspec.Raw) else member


def size_of(message: Members) -> int:
    return sum([len(member) for member in message.values() if isinstance(member, msgspec.Raw)])


def get(value: Any, *path: str | int) -> Any:
    """The value at the path, or None."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value


def _skip(text: str, position: int) -> int:
    return _GAP.match(text, position).end()  # type: ignore[union-attr]


def _walk(text: str, start: int, visit: Callable[[str | int, int], int]) -> int:
    """Where the container ends. `visit` gets each member's key and start, and returns its end."""
    position, index = _skip(text, start + 1), 0
    while text[position] not in "}]":
        key: str | int = index
        if text[start] == "{":
            end = _scan_value(text, position)[1]
            key = parse_tolerantly(text[position:end].encode("latin-1"))
            position = _skip(text, end)
        position, index = _skip(text, visit(key, position)), index + 1
    return position + 1


def _parts(container: Any) -> dict[Any, msgspec.Raw]:
    """The text of each member or item. None of them, if the JSON is only what tolerant parsers take."""
    try:
        parts = _decode_parts(container)
    except (ValueError, RecursionError):
        return {}
    return dict(enumerate(parts)) if isinstance(parts, list) else dict(parts)


def locate(raw: bytes, paths: Iterable[Path]) -> list[tuple[Path, Span]]:
    """Where each path's value lies in valid JSON, in document order. A repeated key is found each time."""
    wanted, found = set(paths), []
    above = {path[:length] for path in wanted for length in range(len(path))} - wanted
    text = raw.decode("latin-1")  # one character for each byte, so offsets carry over

    def search(path: Path, start: int, likely: Any) -> int:
        """`likely` is the value's text as msgspec gave it, and is right unless a key repeats."""
        is_known = likely is not None and text[start] in '{["' and raw.startswith(likely, start)
        if path in above and text[start] in "{[":
            inside = _parts(likely) if is_known else {}
            return _walk(text, start, lambda key, position: search((*path, key), position, inside.get(key)))
        end = start + len(likely) if is_known else _scan_value(text, start)[1]
        if path in wanted:
            found.append((path, (start, end)))
        return end

    search((), _skip(text, 0), raw.strip())
    return found


def items(array: bytes) -> list[bytes]:
    if parts := _parts(array):
        return list(map(bytes, parts.values()))
    text, found = array.decode("latin-1"), []

    def take(_: str | int, start: int) -> int:
        found.append(array[start : (end := _scan_value(text, start)[1])])
        return end

    _walk(text, _skip(text, 0), take)
    return found


def text_at(raw: bytes, path: Path) -> bytes:
    """The exact text of the value that a parser would give for the path."""
    start, end = locate(raw, [path])[-1][1]
    return raw[start:end]


def replace(raw: bytes, texts: Mapping[Path, bytes]) -> bytes:
    """Put each JSON text at its path. The last key of a path is added if its object lacks it."""
    pieces, position, missing = [], 0, dict(texts)
    for path, (start, end) in locate(raw, texts):
        pieces += [raw[position:start], texts[path]]
        position = end
        missing.pop(path, None)
    raw = b"".join([*pieces, raw[position:]])
    for path, text in missing.items():
        start, end = locate(raw, [path[:-1]])[-1][1]
        comma = b"," if raw[start + 1 : end - 1].strip() else b""
        raw = b"".join([raw[: end - 1], comma, orjson.dumps(path[-1]), b":", text, raw[end - 1 :]])
    return raw


def array(texts: Iterable[bytes]) -> bytes:
    return b"[" + b",".join(texts) + b"]"
