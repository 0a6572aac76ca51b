"""Asks an endpoint's routes. Each one's part of a request is a call of its own, with a row of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import structs

from gateway.client import Client
from gateway.endpoint.lists import Listed
from gateway.exchange.answers import Answer
from gateway.exchange.values import Request
from gateway.identity.verifier import Token
from gateway.inspection import handles
from gateway.inspection.sealing import Seals
from gateway.policy.snapshot import ServedRoute
from gateway.protocol import jsontext, messages, mirrors, sse
from gateway.protocol.jsontext import Members, Path, encode, get, members, parsed, size_of
from gateway.protocol.messages import EVENT_STREAM, LISTS, TARGETS
from gateway.refusal import METHOD_NOT_FOUND, Refusal, over_limit, upstream_fault
from gateway.registry import Registry
from gateway.relay import Relay
from gateway.upstream.server import MAX_PAGES
from gateway.upstream.translation.sessions import Session

T = TypeVar("T")
Changes = Mapping[Path, Any]  # to a request's parameters, where None removes one
# Hears each message of a part's stream. The first is empty, and says that the stream has begun.
Listener = Callable[[bytes], Awaitable[None]]

# For a part that has run out of time to record that, before it is dropped.
GRACE_SECONDS = 0.5

_LIST_NOUNS = {"tools": "tools", "prompts": "prompts"}  # in a grant; the other lists are of its resources


class Parts:
    """One verified request's dealings with the routes of its endpoint."""

    def __init__(
        self, registry: Registry, endpoint: ServedRoute, client: Client, request: Request, token: Token
    ) -> None:
        self.endpoint, self.token = endpoint, token
        self.open: dict[Relay, object] = {}  # those in progress, and the task that waits for each
        self._registry, self._in_force, self._client = registry, registry.in_force, client
        # A legacy caller's session is with the endpoint, and stands for one with each route.
        self._session = None if request.modern else Session().id
        if self._session and request.message.method == "initialize":
            self._session = Session.begun_by(request.message.params).id
        elif self._session and (sealed := request.headers.get("mcp-session-id")):
            self._session = self._seals(endpoint).open_handle(handles.SESSION, sealed, 404)

    def routes(self, noun: str = "") -> list[ServedRoute]:
        """Those that have something for this caller. The others are not asked, so they refuse nothing."""
        routes = []
        for route in self.endpoint.members.values():
            with suppress(Refusal):
                grants = route.policy.agent(self.token.principal).held
                routes += [route] if any(not noun or getattr(it.settings, noun) for it in grants) else []
        return routes

    def sealer_of(self, kind: str, handle: Any) -> ServedRoute:
        """The route that sealed a handle. Raises if none did."""
        *others, last = self.endpoint.members.values()
        for route in others:
            with suppress(Refusal):
                self._seals(route).open_handle(kind, handle)
                return route
        self._seals(last).open_handle(kind, handle)
        return last

    def session_with(self, route: ServedRoute) -> str:
        return self._seals(route).seal_handle(handles.SESSION, self._session)

    def request_for(self, route: ServedRoute, request: Request, changes: Changes) -> Request:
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
        if self._session:
            headers["mcp-session-id"] = self.session_with(route)
        return Request(message, headers, request.modern)

    async def serve(
        self, request: Request, route: ServedRoute, changes: Changes, listener: Listener | None = None
    ) -> tuple[int, Members]:
        """Makes one route's part of the request. Gives its status, and the reply that it ended with."""
        if (in_force := self._registry.in_force) is not self._in_force:  # it obeys a reload
            if not (current := in_force.snapshot.find(route.endpoint, route.name)):
                raise Refusal("route.unknown", "this server is no longer served")
            in_force.verifier.check_still_trusted(self.token, (route := current).audiences)
        part = self.request_for(route, request, changes)
        client = _PartClient(self._client, part, route.name, listener)
        self.open[relay := Relay(self._registry, route, client)] = asyncio.current_task()
        try:
            answer = await relay.serve((part, self.token))
            return answer.status, await client.reply_in(answer)
        finally:
            del self.open[relay]
            client.hold.close()

    async def ask(self, request: Request, route: ServedRoute, changes: Changes) -> Members:
        """One route's result, which is empty if it lacks the method."""
        _, reply = await self.serve(request, route, changes)
        if "error" in reply and get(failure := parsed(reply["error"]), "code") != METHOD_NOT_FOUND:
            raise upstream_fault("error", str(get(failure, "message")).removeprefix("Customs: "))
        return members(reply.get("result"))

    async def gather(
        self, routes: Sequence[ServedRoute], work: Callable[[ServedRoute], Awaitable[T]]
    ) -> tuple[dict[str, T], dict[str, str]]:
        """Does the work for all routes at once. Gives what each gave, or why it did not."""
        seconds = self._in_force.snapshot.config.endpoints[self.endpoint.endpoint].list_seconds
        late = upstream_fault("timeout", f"it did not answer in {seconds:g} s (list_seconds)", status=504)
        done, failures = {}, {}

        async def attempt(route: ServedRoute) -> None:
            try:
                async with asyncio.timeout(seconds + GRACE_SECONDS):
                    done[route.name] = await work(route)
            except (Refusal, TimeoutError) as failure:
                failures[route.name] = (failure if isinstance(failure, Refusal) else late).reason

        def give_up() -> None:
            for relay in [relay for relay, task in self.open.items() if task in attempts]:
                relay.interrupt(late)

        attempts = [asyncio.ensure_future(attempt(route)) for route in routes]
        timer = asyncio.get_running_loop().call_later(seconds, give_up)
        try:
            await asyncio.gather(*attempts)
        finally:
            timer.cancel()
        return {it.name: done[it.name] for it in routes if it.name in done}, dict(sorted(failures.items()))

    async def listed(self, request: Request, without: Mapping[str, str] = {}) -> Listed:
        """Every page of each route's list."""
        key, limit = LISTS[request.message.method], self._client.hold.limits.body_bytes

        async def every_page(route: ServedRoute) -> list[Members]:
            items, cursors, size = [], [None], 0
            while len(cursors) <= MAX_PAGES:
                is_first = len(cursors) == 1 and "cursor" not in request.message.params
                page = await self.ask(request, route, {} if is_first else {("cursor",): cursors[-1]})
                if (size := size + size_of(page)) > limit:
                    raise over_limit("body_bytes", limit, "the size of the upstream's list", 502)
                items += jsontext.listed_members(page.get(key))
                if (cursor := parsed(page.get("nextCursor"))) in cursors:
                    break
                cursors.append(cursor)
            return items

        routes = [it for it in self.routes(_LIST_NOUNS.get(key, "resources")) if it.name not in without]
        return Listed(*await self.gather(routes, every_page))

    def _seals(self, route: ServedRoute) -> Seals:
        return Seals(route.sealer, self.token.principal.owner, route.name or route.uri)


def _with(holder: Members, path: Path, new: Any) -> Members:
    key, *rest = map(str, path)
    if rest:
        return holder | {key: _with(members(holder.get(key)), tuple(rest), new)}
    return {name: it for name, it in holder.items() if name != key} if new is None else holder | {key: new}


def events_in(data: bytes) -> list[sse.Event]:
    """The events in a piece of a stream that a relay has written, which holds only whole ones."""
    return sse.Framer(len(data) + 1).feed(data)


def is_streamed(answer: Answer) -> bool:
    return answer.headers.get("Content-Type", "").startswith(EVENT_STREAM)


class _PartClient:
    """Stands for the caller in one route's part."""

    def __init__(self, caller: Client, request: Request, route: str, listener: Listener | None) -> None:
        self.method, self.headers, self.hold = caller.method, request.headers, caller.hold.another(route)
        self.handed_on, self.streaming = caller.handed_on, False
        self._listener, self._last = listener, b""  # and the stream's latest message

    async def read(self, certain: object, limit_name: str = "body_bytes") -> bytes:
        raise NotImplementedError("a part's request has been read already")

    def check(self) -> None:
        pass

    async def stream(self, headers: Mapping[str, str], data: bytes) -> None:
        heard = [b""] * (not self.streaming) + [event.data for event in events_in(data) if event.data]
        self.streaming = True
        for message in heard:
            self._last = message
            if self._listener:
                await self._listener(message)

    async def reply_in(self, answer: Answer) -> Members:
        """The JSON-RPC reply that the part ended with, however it was sent."""
        if not (self.streaming or is_streamed(answer)):
            return members(answer.body or None)
        await self.stream({}, answer.body)
        return members(self._last or None)
