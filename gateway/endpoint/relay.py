"""Finds the route that a request to an endpoint is for, or gathers the answers of all of them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

from gateway import links
from gateway.endpoint import lists
from gateway.endpoint.lists import Listed
from gateway.endpoint.parts import PartClient, changed
from gateway.endpoint.resources import Claims
from gateway.exchange import authorization
from gateway.exchange.answers import Answer
from gateway.exchange.values import Request
from gateway.identity.verifier import Token, require_person
from gateway.inspection import handles
from gateway.inspection.sealing import Seals
from gateway.policy.snapshot import ServedRoute
from gateway.protocol import jsontext, revisions, sse
from gateway.protocol.jsontext import Members, Path, encode, get, members, parsed, size_of
from gateway.protocol.messages import END_SESSION, LISTS, META, RESPONSE, Message
from gateway.refusal import (
    DENIED,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Refusal,
    UpstreamFault,
    over_limit,
    upstream_fault,
)
from gateway.relay import STREAM_HEADERS, Relay
from gateway.upstream import pieces
from gateway.upstream.conversation import SUBSCRIPTION
from gateway.upstream.server import MAX_PAGES
from gateway.upstream.translation.sessions import OURSELVES, Session
from gateway.upstream.transport import QUIET_SECONDS

T = TypeVar("T")

RELISTEN_SECONDS, LONGEST_RELISTEN_SECONDS = 0.5, 60.0

_NAME_BYTES = 100  # about, in a resource's URI
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
_FOR_ALL = ("logging/setLevel", "notifications/cancelled", "notifications/roots/list_changed")
_LIST_NOUNS = {"prompts": "prompts", "resources": "resources", "resourceTemplates": "resources"}


class EndpointRelay(Relay):
    """The first two decisions are the endpoint's. The rest are each route's own, with a row for each."""

    _following: Collection[asyncio.Task[None]] = ()  # a subscription's parts
    _streamed: frozenset[str] = frozenset()  # the routes that have given it a stream

    def _certain_refusal(self, token: Token | Refusal) -> Refusal | None:
        return authorization.refused_by_all(self._route.members.values(), token, self._registry.control.get)

    async def _serve_request(self, request: Request, token: Token) -> Answer:
        self._record.step = "identity"
        require_person(token.principal)
        self._record.step = "authorization"
        self._verified, self._session = token, self._open_session(request, token)
        message, method = request.message, request.message.method
        if found := await self._route_for(request):
            route, changes = found
            self._turn_to(route, request := self._part(route, request, changes))
            return await super()._serve_request(request, token)
        if refusal := self._certain_refusal(token):
            raise replace(refusal)
        if method in ("server/discover", "initialize"):
            return await self._greet(request)
        if method in LISTS:
            return await self._list(request)
        if self.is_subscription:
            return await self._listen(request)
        if method in _FOR_ALL:
            self._record.delegate()
            await self._account(request, *await self._gather(self._routes(), partial(self._ask, request)))
        elif method == "ping" or not message.expects_reply:
            await self._account(request, {}, {})
        else:
            raise Refusal(
                "method.unknown", f"the method {method} is not served at an endpoint", code=METHOD_NOT_FOUND
            )
        if message.expects_reply:
            return links.result(message, {}, request.modern)
        return Answer(200 if method == END_SESSION else 202, b"", {})

    async def _account(self, request: Request, done: Mapping[str, Any], failures: Mapping[str, str]) -> None:
        """Records the request, unless the routes' own rows say all. Raises if nothing can record."""
        if failures or not done:
            reason = "answered by the endpoint" + (f", without {', '.join(failures)}" if failures else "")
            self._record.note_request(request.message, request.headers, "", pinned=False)
            await self._record.close("accepted", 200, {"decision": "pass", "reason": reason})

    def _seals(self, route: ServedRoute, token: Token) -> Seals:
        return Seals(route.sealer, token.principal.owner, route.name or route.uri)

    def _open_session(self, request: Request, token: Token) -> str | None:
        """A legacy caller's session is with the endpoint, and stands for one with each route."""
        if request.modern:
            return None
        if request.message.method == "initialize":
            return Session.begun_by(request.message.params).id
        sealed = request.headers.get("mcp-session-id")
        return (
            self._seals(self._route, token).open_handle(handles.SESSION, sealed, 404)
            if sealed
            else Session().id
        )

    def _part(self, route: ServedRoute, request: Request, changes: Mapping[Path, Any]) -> Request:
        session = self._session and self._seals(route, self._verified).seal_handle(
            handles.SESSION, self._session
        )
        return changed(request, changes, session)

    def _routes(self, noun: str = "") -> list[ServedRoute]:
        """Those that have something for this caller. The others are not asked, so they refuse nothing."""
        principal, routes = self._verified.principal, []
        for route in self._route.members.values():
            with suppress(Refusal):
                if any(
                    not noun or getattr(each.settings, noun) for each in route.policy.agent(principal).held
                ):
                    routes.append(route)
        return routes

    async def _route_for(self, request: Request) -> tuple[ServedRoute, dict[Path, Any]] | None:
        """The one route that a request is for, and the changes that give things their own names again."""
        message, routes = request.message, self._route.members
        if message.method == RESPONSE:
            return self._sealer_of(handles.REQUEST, message.id), {}
        if not message.target:
            return None
        if message.method.startswith("tasks/"):
            return self._sealer_of(handles.TASK, message.target), {}
        holder: Path = ("ref",) if message.method == "completion/complete" else ()
        if message.method.startswith("resources/") or (
            holder and get(message.params, "ref", "type") != "ref/prompt"
        ):
            route, uri = await self._owner_of(message.target, request)
            return route, {} if uri == message.target else {(*holder, "uri"): uri}
        if (name := lists.route_of(message.target, routes)) is None or message.target == f"{name}_":
            noun = "tool" if message.method == "tools/call" else "prompt"
            reason = f"there is no {noun} {message.target} here; each name starts with its route's"
            raise Refusal(f"{noun}.denied", reason, code=INVALID_PARAMS, advice_on=message.target)
        return routes[name], {(*holder, "name"): message.target[len(name) + 1 :]}

    def _sealer_of(self, kind: str, handle: Any) -> ServedRoute:
        """The route that sealed a handle. Raises if none did."""
        for route in self._route.members.values():
            with suppress(Refusal):
                self._seals(route, self._verified).open_handle(kind, handle)
                return route
        return self._seals(route, self._verified).open_handle(kind, handle)  # type: ignore[no-any-return]

    async def _owner_of(self, uri: str, request: Request) -> tuple[ServedRoute, str]:
        routes, principal = self._route.members, self._verified.principal
        named, own = lists.unqualified(uri)
        if named in routes and own:
            return routes[named], own
        candidates = [
            each.name for each in self._routes() if each.policy.agent(principal).find("resource", uri)
        ]
        if not candidates:
            raise Refusal(
                "resource.denied", f"the agent may not use the resource {uri} on any route", advice_on=uri
            )
        if len(candidates) == 1:
            return routes[candidates[0]], uri
        remembered, key = self._registry.claims, (self._route.uri, principal.owner, principal.agent)
        if key in remembered:
            with suppress(Refusal):
                return routes[remembered[key].owner(uri, candidates)], uri
        uris, templates = await asyncio.gather(
            *(self._listed(_listing(request, f"resources/{kind}")) for kind in ("list", "templates/list"))
        )
        remembered[key] = claims = _claims(uris, templates)
        return routes[claims.owner(uri, candidates)], uri

    async def _ask(self, request: Request, route: ServedRoute, changes: Mapping[Path, Any] = {}) -> Members:
        """Makes one route's part of the request, as a call of its own, and gives its result."""
        route = self._now_in_force(route)
        part, hold = self._part(route, request, changes), self._client.hold.another(route.name)
        client = PartClient(self._client, part, hold, listens=self.is_subscription)
        try:
            reply = await client.reply_in(
                await Relay(self._registry, route, client).serve((part, self._verified))
            )
        finally:
            hold.close()
            if client.streaming:
                self._streamed |= {route.name}
        if "error" in reply and get(failure := parsed(reply["error"]), "code") != METHOD_NOT_FOUND:
            reason = str(get(failure, "message")).removeprefix("Customs: ")
            raise (
                Refusal("route.refused", reason)
                if get(failure, "code") == DENIED
                else upstream_fault("error", reason)
            )
        return members(reply.get("result"))

    def _now_in_force(self, route: ServedRoute) -> ServedRoute:
        """A part that begins after a reload obeys the new policy."""
        if (in_force := self._registry.in_force) is self._in_force:
            return route
        if not (current := in_force.snapshot.find(route.endpoint, route.name)):
            raise Refusal("route.unknown", "this server is no longer served")
        in_force.verifier.check_still_trusted(self._verified, current.audiences)
        return current

    async def _gather(
        self, routes: Sequence[ServedRoute], work: Callable[[ServedRoute], Awaitable[T]]
    ) -> tuple[dict[str, T], dict[str, str]]:
        """Does the work for all routes at once. Gives what each gave, or why it did not."""
        seconds, failures = self._in_force.snapshot.config.endpoints[self._route.endpoint].list_seconds, {}

        async def attempt(route: ServedRoute) -> T | None:
            try:
                async with asyncio.timeout(seconds):
                    return await work(route)
            except Refusal as refusal:
                failures[route.name] = refusal.reason
            except TimeoutError:
                failures[route.name] = f"it did not answer in {seconds:g} s (list_seconds)"
            return None

        results = await asyncio.gather(*map(attempt, routes))
        done = {
            route.name: result for route, result in zip(routes, results, strict=True) if result is not None
        }
        return done, dict(sorted(failures.items()))

    async def _listed(self, request: Request, only: Collection[str] = ()) -> Listed:
        key = LISTS[request.message.method]

        async def every_page(route: ServedRoute) -> list[Members]:
            items, cursors, size, limit = [], [None], 0, self._client.hold.limits.body_bytes
            while len(cursors) <= MAX_PAGES:
                page = await self._ask(
                    request,
                    route,
                    {("cursor",): cursors[-1]}
                    if cursors[-1] is not None or "cursor" in request.message.params
                    else {},
                )
                if (size := size + size_of(page)) > limit:
                    raise over_limit("body_bytes", limit, "the size of the upstream's list", 502)
                items += jsontext.listed_members(page.get(key))
                if (cursor := parsed(page.get("nextCursor"))) in cursors:
                    break
                cursors.append(cursor)
            return items

        routes = [
            each for each in self._routes(_LIST_NOUNS.get(key, "tools")) if not only or each.name in only
        ]
        return Listed(*await self._gather(routes, every_page))

    async def _list(self, request: Request) -> Answer:
        message, cursor = request.message, str(request.message.params.get("cursor") or 0)
        if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 10):
            raise Refusal(
                "request.invalid", "this cursor did not come from the endpoint", code=INVALID_PARAMS
            )
        self._record.delegate()
        listed = await self._listed(request)
        await self._account(request, *listed)
        key, routes = LISTS[message.method], self._route.members
        contested = await self._contested(listed, request) if key == "resources" else ()
        return _answer(request, lists.merged(listed, key, routes, int(cursor), contested))

    async def _contested(self, uris: Listed, request: Request) -> Collection[str]:
        if len(uris.items) < 2 or not any(uris.items.values()):
            return ()
        claims = _claims(uris, await self._listed(_listing(request, "resources/templates/list"), uris.items))
        return await self._run(claims.size * _NAME_BYTES, claims.contested)

    async def _greet(self, request: Request) -> Answer:
        self._record.delegate()
        greetings, failures = await self._gather(self._routes(), partial(self._ask, request))
        await self._account(request, greetings, failures)
        greeting = lists.greeting(greetings, failures, request.modern)
        if request.modern:
            versions = revisions.served(self._route.legacy)
            return _answer(
                request, greeting | {"supportedVersions": versions, "_meta": {META + "serverInfo": OURSELVES}}
            )
        version = Session.begun_by(request.message.params).version
        answer = _answer(request, greeting | {"protocolVersion": version, "serverInfo": OURSELVES})
        session = self._seals(self._route, self._verified).seal_handle(handles.SESSION, self._session)
        return structs.replace(answer, headers={**answer.headers, "Mcp-Session-Id": session})

    async def _listen(self, request: Request) -> Answer:
        """One stream for the news of all routes. It ends when the last of theirs does."""
        message, wanted = request.message, members(request.message.params.get("notifications"))
        parts: dict[str, dict[Path, Any]] = {route.name: {} for route in self._routes()}
        for key in wanted.keys() & {"resourceSubscriptions", "taskIds"}:
            for changes in parts.values():
                changes["notifications", key] = None
            for name in map(str, wanted[key] if isinstance(wanted[key], list) else ()):
                route, own = (
                    (self._sealer_of(handles.TASK, name), name)
                    if key == "taskIds"
                    else await self._owner_of(name, request)
                )
                changes = parts.setdefault(route.name, {})
                changes["notifications", key] = [*(changes.get(("notifications", key)) or ()), own]
        self._record.delegate()
        acknowledged = {"notifications": wanted, "_meta": {SUBSCRIPTION: message.id}}
        first = sse.message(encode(pieces.request("notifications/subscriptions/acknowledged", acknowledged)))
        await self._client.stream(STREAM_HEADERS, first if request.modern else b"")
        routes = self._route.members
        self._following = streams = {
            asyncio.ensure_future(self._follow(request, routes[name], changes))
            for name, changes in parts.items()
        }
        try:
            while streams and (await asyncio.wait(streams, timeout=QUIET_SECONDS))[1]:
                await self._client.stream(STREAM_HEADERS, sse.KEEP_ALIVE)
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.gather(*streams, return_exceptions=True)
        return Answer(200, sse.message(_answer(request, {}).body) if message.expects_reply else b"", {})

    async def _follow(self, request: Request, route: ServedRoute, changes: Mapping[Path, Any]) -> None:
        """Listens to one route, and again if its server drops the stream, since the caller cannot tell."""
        clock, pause = self._registry.clock, RELISTEN_SECONDS
        while True:
            began = clock.monotonic()
            with suppress(UpstreamFault):
                await self._ask(request, route, changes)
            was_steady = clock.monotonic() - began > LONGEST_RELISTEN_SECONDS
            pause = RELISTEN_SECONDS if was_steady else min(2 * pause, LONGEST_RELISTEN_SECONDS)
            if route.name not in self._streamed or clock.time() + pause >= self._verified.expires:
                return
            await asyncio.sleep(pause)

    def interrupt(self, refusal: Refusal) -> None:
        for stream in self._following:
            stream.cancel()
        super().interrupt(refusal)


def _answer(request: Request, result: Members) -> Answer:
    hints = {"resultType": "complete", **(_UNCACHED if result else {})} if request.modern else {}
    return Answer(
        200, encode(pieces.result(request.message.id, result | hints)), {"Content-Type": "application/json"}
    )


def _claims(uris: Listed, templates: Listed) -> Claims:
    unknown = [*uris.failures, *templates.failures]
    return Claims(lists.names_in(uris, "resources"), lists.names_in(templates, "resourceTemplates"), unknown)


def _listing(request: Request, method: str) -> Request:
    """A request for a list, in the caller's own era."""
    meta = {key: value for key, value in request.message.meta.items() if key.startswith(META)}
    value = pieces.request(method, {"_meta": meta} if meta else {}, "resources")
    headers = {name: text for name, text in request.headers.items() if name not in ("mcp-name", "mcp-method")}
    headers |= {"mcp-method": method} if request.modern else {}
    return Request(
        Message(encode(value), value, "resources", method, value["params"], meta), headers, request.modern
    )
