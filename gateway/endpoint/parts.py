"""One route's part of a request to an endpoint."""

import time
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from gateway.budget import Hold
from gateway.exchange.answers import Answer
from gateway.exchange.values import Request
from gateway.protocol import jsontext, messages, mirrors, sse
from gateway.protocol.jsontext import Members, Path, encode, members
from gateway.protocol.messages import TARGETS
from gateway.refusal import Refusal
from gateway.relay import Client
from gateway.upstream import pieces
from gateway.upstream.conversation import SUBSCRIPTION

# A route whose stream takes longer to begin may have been left out of the caller's list.
LATE_SECONDS = 2


def changed(request: Request, changes: Mapping[Path, Any], session: str | None = None) -> Request:
    """The request with other values among its parameters, where None removes one, and in another session."""
    message, headers = request.message, dict(request.headers)
    if changes:
        exact, value = members(message.raw), message.value
        for path, new in changes.items():
            exact, value = _with(exact, ("params", *path), new), _with(value, ("params", *path), new)
        target = messages.target_of(message.method, value["params"])
        message = structs.replace(
            message, raw=encode(exact), value=value, params=value["params"], target=target
        )
        if "mcp-name" in headers and message.method in TARGETS:
            headers["mcp-name"] = mirrors.encode(target)
    if session:
        headers["mcp-session-id"] = session
    return Request(message, headers, request.modern)


def _with(holder: Members, path: Path, new: Any) -> Members:
    key, *rest = map(str, path)
    if rest:
        return holder | {key: _with(members(holder.get(key)), tuple(rest), new)}
    return (
        {name: value for name, value in holder.items() if name != key} if new is None else holder | {key: new}
    )


class PartClient:
    """Stands for the caller in one route's part. News goes on to the caller's own stream, if it `listens`."""

    def __init__(self, caller: Client, request: Request, hold: Hold, listens: bool) -> None:
        self.method, self.headers, self.hold, self.streaming = caller.method, request.headers, hold, False
        self.handed_on = caller.handed_on
        self._caller, self._listens = caller, listens
        self._last = b""  # the stream's latest message
        self._request, self._late = request, time.monotonic() + LATE_SECONDS

    async def read(self, refusal: Refusal | None, limit_name: str = "body_bytes") -> bytes:
        raise NotImplementedError("a part's request has been read already")

    def check(self) -> None:
        pass

    async def stream(self, headers: Mapping[str, str], data: bytes) -> None:
        if self._listens and not self.streaming and time.monotonic() > self._late:
            await self._announce_tools(headers)
        self.streaming = True
        for event in sse.Framer(len(data) + 1).feed(data) if data else ():
            self._last = event.data or self._last
            method = (
                jsontext.parsed(members(event.data).get("method")) if self._listens and event.data else None
            )
            if method and method != "notifications/subscriptions/acknowledged":
                await self._caller.stream(headers, sse.message(event.data))

    async def _announce_tools(self, headers: Mapping[str, str]) -> None:
        message, modern = self._request.message, self._request.modern
        if not modern or jsontext.get(message.params, "notifications", "toolsListChanged"):
            params = {"_meta": {SUBSCRIPTION: message.id}} if modern else {}
            news = pieces.request("notifications/tools/list_changed", params)
            await self._caller.stream(headers, sse.message(encode(news)))

    async def reply_in(self, answer: Answer) -> Members:
        """The JSON-RPC reply that the part ended with, however it was sent."""
        if not self.streaming and not answer.headers.get("Content-Type", "").startswith(
            messages.EVENT_STREAM
        ):
            return members(answer.body or None)
        await self.stream({}, answer.body)
        return members(self._last or None)
