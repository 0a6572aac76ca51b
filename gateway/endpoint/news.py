"""One stream for the news of all of an endpoint's routes. It ends when the last of theirs does."""

import asyncio
from http import HTTPStatus
from typing import Any

from gateway.client import STREAM_HEADERS, Client
from gateway.endpoint.parts import Changes, Parts
from gateway.endpoint.uris import Uris
from gateway.exchange.values import Request
from gateway.inspection import handles
from gateway.protocol import sse
from gateway.protocol.jsontext import Members, Path, encode, get, members, parsed
from gateway.refusal import DENIED, Refusal
from gateway.upstream import pieces
from gateway.upstream.conversation import LIST_CHANGES, SUBSCRIPTION
from gateway.upstream.transport import QUIET_SECONDS
from schemas.clock import Clock

RELISTEN_SECONDS, LONGEST_RELISTEN_SECONDS = 0.5, 60.0
# A route whose stream takes longer to begin may have been left out of the caller's list.
LATE_SECONDS = 2

_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class News:
    def __init__(self, parts: Parts, uris: Uris, request: Request, client: Client, clock: Clock) -> None:
        self._parts, self._uris, self._request = parts, uris, request
        self._client, self._clock = client, clock
        self._wanted = members(request.message.params.get("notifications"))
        self._watched: dict[str, dict[str, str]] = {}  # by route: its own URIs, and the caller's for them
        self._streams: set[asyncio.Task[None]] = set()

    async def divided(self) -> dict[str, dict[Path, Any]]:
        """The changes that leave each route only its own resources and tasks to watch."""
        keys = self._wanted.keys() & {"resourceSubscriptions", "taskIds"}
        nothing: dict[Path, Any] = {("notifications", key): None for key in keys}
        parts = {route.name: dict(nothing) for route in self._parts.routes()}
        for key in keys:
            for name in map(str, self._wanted[key] if isinstance(self._wanted[key], list) else ()):
                if key == "taskIds":
                    route, own = self._parts.sealer_of(handles.TASK, name), name
                else:
                    route, own = await self._uris.owner_of(name)
                    self._watched.setdefault(route.name, {})[own] = name
                changes = parts.setdefault(route.name, dict(nothing))
                changes["notifications", key] = [*(changes["notifications", key] or ()), own]
        return parts

    async def relay(self, parts: dict[str, dict[Path, Any]]) -> None:
        await self._client.stream(STREAM_HEADERS, b"")
        if self._request.modern:
            await self._tell(_ACKNOWLEDGED, {"notifications": self._wanted})
        self._streams = streams = {asyncio.ensure_future(self._follow(*part)) for part in parts.items()}
        try:
            while streams and (await asyncio.wait(streams, timeout=QUIET_SECONDS))[1]:
                await self._client.stream(STREAM_HEADERS, sse.KEEP_ALIVE)
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.gather(*streams, return_exceptions=True)

    def end(self, refusal: Refusal) -> None:
        """Each part first learns why, or it would record that the caller had left."""
        for relay in self._parts.open:
            relay.interrupt(refusal)
        for stream in self._streams:
            asyncio.get_running_loop().call_soon(stream.cancel)

    async def _follow(self, route: str, changes: Changes) -> None:
        """Listens to one route, and again if its server is down or hangs up, since the caller cannot tell."""
        clock, pause, served = self._clock, RELISTEN_SECONDS, self._parts.endpoint.members[route]
        was_down = has_streamed = False

        async def hear(data: bytes) -> None:
            nonlocal has_streamed
            has_streamed = True
            if data:
                await self._pass_on(route, data)
            elif was_down or clock.monotonic() > began + LATE_SECONDS:
                for method, kind in LIST_CHANGES.items():
                    if self._wanted.get(kind) or not self._request.modern:
                        await self._tell(method, {})

        while True:
            began, has_streamed = clock.monotonic(), False
            status, reply = await self._parts.serve(self._request, served, changes, hear)
            was_steady = clock.monotonic() - began > LONGEST_RELISTEN_SECONDS
            pause = RELISTEN_SECONDS if was_steady else min(2 * pause, LONGEST_RELISTEN_SECONDS)
            was_down = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
            is_refused = get(parsed(reply.get("error")), "code") == DENIED
            is_over = is_refused or clock.time() + pause >= self._parts.token.expires
            if is_over or not (has_streamed or was_down):
                return
            await asyncio.sleep(pause)

    async def _pass_on(self, route: str, data: bytes) -> None:
        message = members(data)
        if (method := parsed(message.get("method"))) == "notifications/resources/updated":
            uri = str(parsed(members(message.get("params")).get("uri")))
            if (known_as := await self._known_as(route, uri)) != uri:
                data = encode(message | {"params": members(message.get("params")) | {"uri": known_as}})
        if method and method != _ACKNOWLEDGED:
            await self._client.stream(STREAM_HEADERS, sse.message(data))

    async def _known_as(self, route: str, uri: str) -> str:
        """As the caller wrote it, or what it is a part of. A legacy caller wrote it in another request."""
        watched = self._watched.get(route, {})
        if (own := max(filter(uri.startswith, watched), key=len, default=None)) is not None:
            return watched[own] + uri.removeprefix(own)
        return (await self._uris.renamed(route, [uri])).get(uri, uri)

    async def _tell(self, method: str, params: Members) -> None:
        tag = {"_meta": {SUBSCRIPTION: self._request.message.id}} if self._request.modern else {}
        await self._client.stream(STREAM_HEADERS, sse.message(encode(pieces.request(method, params | tag))))
