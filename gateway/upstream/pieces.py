"""Messages taken apart one level, to be readdressed and translated with every value's text kept.

Whatever remaps or translates is an asynchronous generator of these, which `reply_of` makes a `Reply`.
"""

from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from gateway.protocol import jsontext, sse
from gateway.protocol.jsontext import Members, encode, get, members, parsed
from gateway.protocol.messages import QUIET, Frame
from gateway.refusal import over_limit
from gateway.upstream.transport import Reply
from infra.tasks import in_background
from schemas.config.limits import Limits

# The messages of one reply, the answer last. An empty one stands for a long silence.
Pieces = AsyncGenerator[Members, None]
SILENCE: Final[Members] = {}

# Over HTTP, 2026-07-28 gives these errors a status: no such method, a missing capability, another revision.
_ERROR_STATUSES: Final = {"-32601": 404, "-32021": 400, "-32022": 400}


@dataclass(eq=False)
class Rejected(Exception):
    """The server answered with an HTTP error, which the caller is to get as it is."""

    status: int
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(default=b"", repr=False)

    @property
    def is_of_session(self) -> bool:
        """Whether the server does not know the session. Some say so with 400."""
        return self.status == 404 or (self.status == 400 and b"session" in self.body.lower())


def is_answer(message: Members) -> bool:
    return "method" not in message and bool(message)


def result(request_id: Any, value: Any) -> Members:
    return {"jsonrpc": "2.0", "id": request_id, "result": value}


def error(request_id: Any, code: int, text: str) -> Members:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": f"Customs: {text}"}}


def request(method: str, params: Any, request_id: Any = None) -> Members:
    return {
        "jsonrpc": "2.0",
        **({} if request_id is None else {"id": request_id}),
        "method": method,
        "params": params,
    }


def taken_apart(data: bytes, limits: Limits) -> list[Members]:
    """The messages in a body, a line or an event. What is not JSON-RPC holds none."""
    if jsontext.has_more_values(data, limits.values):
        raise over_limit("values", limits.values, "the count of values in the upstream's message", 502)
    with suppress(ValueError, IndexError):
        texts = jsontext.items(data) if data[:64].lstrip().startswith(b"[") else [data]
        return [
            each for each in map(members, texts) if not each.keys().isdisjoint(("method", "result", "error"))
        ]
    return []


async def pieces_of(reply: Reply, limits: Limits) -> Pieces:
    """The messages of an HTTP reply. Raises Rejected for an error status."""
    answered = False
    try:
        while not answered and (frame := await reply.read()):
            if reply.status >= 400:
                raise Rejected(reply.status, reply.headers, frame.data)
            for message in [SILENCE] if frame is QUIET else taken_apart(frame.data, limits):
                answered = is_answer(message)
                yield message
    finally:
        reply.close(answered)


async def only(message: Members) -> Pieces:
    yield message


class Whole:
    """A reply that is there already."""

    streamed, arrived = False, True

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
        self.status, self.headers = status, headers
        self._frame: Frame | None = Frame(body, status=status)

    async def read(self) -> Frame | None:
        frame, self._frame = self._frame, None
        return frame

    def close(self, answered: bool) -> None:
        pass


class _Stream:
    status, streamed, arrived = 200, True, False

    def __init__(self, first: Members, rest: Pieces, headers: Mapping[str, str]) -> None:
        self.headers, self._rest = headers, rest
        self._first: Members | None = first

    async def read(self) -> Frame | None:
        try:
            message, self._first = await anext(self._rest, None) if self._first is None else self._first, None
        except Rejected as rejection:
            return Frame(rejection.body, status=rejection.status)
        if not message:
            return None if message is None else QUIET
        data = encode(message)
        return Frame(data, sse.Event(sse.message(data), data, {b"event": b"message"}, b""))

    def close(self, answered: bool) -> None:
        in_background(self._rest.aclose())


async def reply_of(pieces: Pieces, headers: Mapping[str, str], modern: bool) -> Reply:
    """One body if the answer comes first, and otherwise an event stream."""
    first = await anext(pieces, SILENCE)
    if not is_answer(first):
        return _Stream(first, pieces, headers)
    await pieces.aclose()
    code = str(get(parsed(first["error"]), "code")) if modern and "error" in first else ""
    return Whole(_ERROR_STATUSES.get(code, 200), headers, encode(first))
