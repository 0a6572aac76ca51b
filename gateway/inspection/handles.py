"""Finds the state handles in a message: seals them on the way out, and opens them on the way back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson

from gateway.inspection.sealing import HANDLE_PREFIX, Seals
from gateway.protocol import jsontext
from gateway.protocol.jsontext import Edits, Path, get
from gateway.protocol.messages import META, Message
from gateway.refusal import Refusal

TASK, STATE, SESSION, REQUEST, FIELD = "task id", "requestState", "session id", "request id", "handle"

# A shorter handle, such as "12", could be an unrelated word, so it is sealed only in its own field.
_DISTINCTIVE_LENGTH = 8
_RELATED_TASK, _WATCHED = ("_meta", META + "related-task"), ("notifications", "taskIds")
_HOLDERS = frozenset({"requestState", "taskId", "task", "tasks", "notifications"})


def _protocol_handles(message: dict[str, Any]) -> list[tuple[Path, str, Any]]:
    side = "params" if "method" in message else "result"
    holder = message.get(side)
    if not isinstance(holder, dict) or (_HOLDERS.isdisjoint(holder) and not get(holder, *_RELATED_TASK)):
        return []
    paths: list[Path] = [("requestState",), ("taskId",), ("task", "taskId"), (*_RELATED_TASK, "taskId")]
    if isinstance(tasks := holder.get("tasks"), list):
        paths += [("tasks", index, "taskId") for index in range(len(tasks))]
    if isinstance(watched := get(holder, *_WATCHED), list):
        paths += [(*_WATCHED, index) for index in range(len(watched))]
    else:
        paths.append(_WATCHED)
    return [
        ((side, *path), STATE if path == ("requestState",) else TASK, handle)
        for path in paths
        if (handle := get(holder, *path)) is not None
    ]


def open_protocol(message: dict[str, Any], seals: Seals) -> tuple[Edits, dict[str, str]]:
    """The edits that open a request's handles, and each task's tool, whose actions apply to its output."""
    edits, tasks = {}, {}
    for path, kind, handle in _protocol_handles(message):
        value, tool = seals.open_handle(kind, handle)
        edits[path] = orjson.dumps(value)
        if kind == TASK:
            tasks[str(value)] = tool
    return edits, tasks


def seal_protocol(message: dict[str, Any], seals: Seals, tasks: Mapping[str, str], tool: str) -> Edits:
    """The edits that seal a result's handles. A new task belongs to `tool`."""
    return {
        path: orjson.dumps(seals.seal_handle(kind, [handle, tasks.get(str(handle), tool)]))
        for path, kind, handle in _protocol_handles(message)
    }


def seal_request_id(message: dict[str, Any], seals: Seals, tool: str) -> Edits:
    """Seals the id of a legacy server's own request, so that the answer can be judged as the tool's."""
    path: Path = ("params", "requestId") if message.get("method") == "notifications/cancelled" else ("id",)
    if "method" not in message or type(request_id := get(message, *path)) not in (str, int):
        return {}
    return {path: orjson.dumps(seals.seal_handle(REQUEST, [request_id, tool]))}


def open_request_id(response: Message, seals: Seals) -> tuple[Edits, str]:
    """The edit that gives the server its own id back, and the tool that asked, if a tool did."""
    if not str(response.id).startswith(HANDLE_PREFIX):
        return {}, ""
    request_id, tool = seals.open_handle(REQUEST, response.id)
    return {("id",): orjson.dumps(request_id)}, tool


class DeclaredHandles:
    """The fields that a route declares, at any depth of a tool's results and arguments."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {name.casefold() for name in names}
        either = b"|".join(re.escape(orjson.dumps(name)[1:-1]) for name in names)
        # Group 2 is how a quote is escaped at this level, since JSON text is often nested in a string.
        self._field = re.compile(
            rb'(?<!\\)((\\*+)"(?:%b)\2"\s*:\s*)(?:\2"(.{0,8192}?)(?<!\\)\2"|(-?\d+)(?![.eE\d]))' % either
        )
        self._word = re.compile(rb"(?<![\w\\-])[\w-]{%d,}" % _DISTINCTIVE_LENGTH)

    def seal(self, raw: bytes, seals: Seals) -> bytes:
        """Seals each handle's JSON text in its field, and wherever prose repeats it."""
        sealed: dict[bytes, bytes] = {}

        def in_field(match: re.Match[bytes]) -> bytes:
            text, number = match[3], match[4]
            value = number or b'%b"%b%b"' % (match[2], text, match[2])
            for _ in range(0 if number else len(match[2]).bit_length()):
                value = jsontext.parse_tolerantly(b'"%b"' % value).encode(errors="replace")
            handle = sealed[number or text] = seals.seal_handle(
                FIELD, value.decode(errors="replace")
            ).encode()
            return b'%b%b"%b%b"' % (match[1], match[2], handle, match[2])

        raw = self._field.sub(in_field, raw)
        distinctive = {value: handle for value, handle in sealed.items() if not value.isdigit()}
        return self._word.sub(lambda word: distinctive.get(word[0], word[0]), raw) if distinctive else raw

    def open(self, arguments: Any, seals: Seals) -> Edits:
        found = self._fields(arguments, ("params", "arguments"))
        return {path: seals.open_handle(FIELD, handle).encode() for path, handle in found}

    def _fields(self, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(key, str) and key.casefold() in self._names and item is not None:
                    yield (*path, key), item
                else:
                    yield from self._fields(item, (*path, key))
        elif isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            # Servers parse JSON text in an argument again, which would be a way round the seal.
            try:
                hidden = any(self._fields(jsontext.parse_tolerantly(value.encode()), path))
            except (ValueError, RecursionError):
                return
            if hidden:
                raise Refusal(
                    "handle.invalid", "pass a handle as a field, not inside JSON text", for_model=True
                )
