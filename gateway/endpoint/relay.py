"""Finds the route that a request to an endpoint is for, or gathers the answers of all of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import orjson
from msgspec import structs

from gateway import own_answers
from gateway.endpoint import lists, resources
from gateway.endpoint.news import News
from gateway.endpoint.parts import Changes, Parts, events_in, is_streamed
from gateway.endpoint.uris import Uris
from gateway.exchange import authorization
from gateway.exchange.answers import Answer
from gateway.exchange.values import Request
from gateway.identity.verifier import Token, require_person
from gateway.inspection import handles
from gateway.policy.snapshot import ServedRoute
from gateway.protocol import jsontext, revisions, sse
from gateway.protocol.jsontext import Members, Path, get
from gateway.protocol.messages import END_SESSION, LISTS, RESPONSE
from gateway.refusal import INVALID_PARAMS, METHOD_NOT_FOUND, Refusal
from gateway.relay import Relay

_FOR_ALL = ("logging/setLevel", "notifications/cancelled", "notifications/roots/list_changed")


class EndpointRelay(Relay):
    """The first two decisions are the endpoint's. The rest are each route's own, with a row for each."""

    _news: News | None = None

    def _certain_refusal(self, token: Token | Refusal) -> Refusal | None:
        return authorization.refused_by_all(self._route.members.values(), token, self._registry.control.get)

    async def _serve_request(self, request: Request, token: Token) -> Answer:
        self._record.step = "identity"
        require_person(token.principal)
        self._record.step = "authorization"
        self._parts = parts = Parts(self._registry, self._route, self._client, request, token)
        message, method = request.message, request.message.method
        if found := await self._route_for(request):
            route, changes = found
            self._turn_to(route, part := parts.request_for(route, request, changes))
            answer = await super()._serve_request(part, token)
            has_uris = bool(changes) if method == "resources/read" else b'"resource_link"' in answer.body
            return await self._with_our_uris(answer, request) if has_uris else answer
        if refusal := self._certain_refusal(token):
            raise replace(refusal)
        if method in ("server/discover", "initialize"):
            return await self._greet(request)
        if method in LISTS:
            return await self._list(request)
        if self.is_subscription:
            return await self._listen(request)
        if method in _FOR_ALL:
            await self._ask_all(request)
        elif method == "ping" or not message.expects_reply:
            await self._account(request, {}, {})
        else:
            reason = f"the method {method} is not served at an endpoint"
            raise Refusal("method.unknown", reason, code=METHOD_NOT_FOUND)
        if message.expects_reply:
            return own_answers.result(message, {}, request.modern)
        return Answer(200 if method == END_SESSION else 202, b"", {})

    def _uris(self, request: Request) -> Uris:
        return Uris(self._registry, self._parts, request)

    async def _route_for(self, request: Request) -> tuple[ServedRoute, Changes] | None:
        """The one route that a request is for, and the changes that give things their own names again."""
        message, routes = request.message, self._route.members
        if message.method == RESPONSE:
            return self._parts.sealer_of(handles.REQUEST, message.id), {}
        if not message.target:
            return None
        if message.method.startswith("tasks/"):
            return self._parts.sealer_of(handles.TASK, message.target), {}
        holder: Path = ("ref",) if message.method == "completion/complete" else ()
        completes_uri = holder and get(message.params, "ref", "type") != "ref/prompt"
        if completes_uri or message.method.startswith("resources/"):
            route, uri = await self._uris(request).owner_of(message.target)
            return route, {} if uri == message.target else {(*holder, "uri"): uri}
        if (name := lists.route_of(message.target, routes)) is None or message.target == f"{name}_":
            noun = "tool" if message.method == "tools/call" else "prompt"
            reason = f"there is no {noun} {message.target} here; each name starts with its route's"
            raise Refusal(f"{noun}.denied", reason, code=INVALID_PARAMS, advice_on=message.target)
        return routes[name], {(*holder, "name"): message.target[len(name) + 1 :]}

    async def _with_our_uris(self, answer: Answer, request: Request) -> Answer:
        """A route's answer, with URIs that the caller can read through the endpoint."""

        async def renamed(data: bytes) -> bytes:
            found = await self._run(len(data), resources.uris_in, data)
            if request.message.method == "resources/read":  # of a qualified URI
                names: Mapping[str, str] = {it: resources.qualified(route, it) for it in found.values()}
            else:
                names = await self._uris(request).renamed(route, found.values())
            edits = {path: orjson.dumps(names[uri]) for path, uri in found.items() if uri in names}
            return await self._run(len(data), jsontext.replace, data, edits) if edits else data

        route = self._route.name
        if not (self._client.streaming or is_streamed(answer)):
            return structs.replace(answer, body=await renamed(answer.body))
        events = [
            it.raw if (data := await renamed(it.data)) is it.data else sse.compose(it.fields, data)
            for it in events_in(answer.body)
        ]
        return structs.replace(answer, body=b"".join(events))

    async def _account(self, request: Request, done: Mapping[str, Any], failures: Mapping[str, str]) -> None:
        """Records the request, unless the routes' own rows say all. Raises if nothing can record."""
        if failures or not done:
            reason = "answered by the endpoint" + (f", without {', '.join(failures)}" if failures else "")
            self._record.note_request(request.message, request.headers, "", pinned=False)
            await self._record.close("accepted", 200, {"decision": "pass", "reason": reason})

    async def _ask_all(self, request: Request) -> tuple[dict[str, Members], dict[str, str]]:
        self._record.delegate()
        outcome = await self._parts.gather(
            self._parts.routes(), partial(self._parts.ask, request, changes={})
        )
        await self._account(request, *outcome)
        return outcome

    async def _list(self, request: Request) -> Answer:
        key, cursor = LISTS[request.message.method], str(request.message.params.get("cursor") or 0)
        if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 10):
            raise Refusal(
                "request.invalid", "this cursor did not come from the endpoint", code=INVALID_PARAMS
            )
        self._record.delegate()
        listed = await self._parts.listed(request)
        await self._account(request, *listed)
        contested = await self._uris(request).contested(listed) if key == "resources" else ()
        page = lists.merged(listed, key, self._route.members, int(cursor), contested)
        return own_answers.result(request.message, page, request.modern)

    async def _greet(self, request: Request) -> Answer:
        offer = lists.greeting(*await self._ask_all(request), request.modern)
        if request.modern:
            return own_answers.discovery(request.message, offer, revisions.served(self._route.legacy))
        return own_answers.greeting(request.message, offer, self._parts.session_with(self._route))

    async def _listen(self, request: Request) -> Answer:
        news = self._news = News(
            self._parts, self._uris(request), request, self._client, self._registry.clock
        )
        parts = await news.divided()
        self._record.delegate()
        await news.relay(parts)
        last = own_answers.result(request.message, {}, request.modern).body
        return Answer(200, sse.message(last) if request.message.expects_reply else b"", {})

    def interrupt(self, refusal: Refusal) -> None:
        if self._news:
            self._news.end(refusal)
        super().interrupt(refusal)
