"""Translates between the URIs that a caller uses at an endpoint, and each route's own."""

from collections.abc import Iterable, Mapping
from functools import partial

from gateway import threads
from gateway.endpoint import lists
from gateway.endpoint.lists import Listed
from gateway.endpoint.parts import Parts
from gateway.endpoint.resources import FRESH_SECONDS, QUALIFIED, Claims, Offer, qualified, unqualified
from gateway.exchange.values import Request
from gateway.policy.snapshot import ServedRoute
from gateway.protocol.jsontext import encode
from gateway.protocol.messages import META, Message
from gateway.refusal import Refusal
from gateway.registry import Registry
from gateway.upstream import pieces

_NAME_BYTES = 100  # about, in a resource's URI
_OF_ONE_REQUEST = ("mcp-name", "mcp-method", "last-event-id")


class Uris:
    def __init__(self, registry: Registry, parts: Parts, request: Request) -> None:
        self._registry, self._parts, self._request = registry, parts, request
        self._principal = principal = parts.token.principal
        self._run = partial(threads.run, principal.owner)
        self._key = (parts.endpoint.uri, principal.owner, principal.agent)

    async def owner_of(self, uri: str) -> tuple[ServedRoute, str]:
        """The route that serves a caller's URI, and its own URI for it."""
        routes, (named, own) = self._parts.endpoint.members, unqualified(uri)
        if named in routes and own:
            return routes[named], own
        if not (candidates := self._candidates(uri)):
            reason = f"the agent may not use the resource {uri} on any route"
            raise Refusal("resource.denied", reason, advice_on=uri)
        if len(candidates) == 1:
            return routes[candidates[0]], uri
        owner = (fresh := self._fresh()) and fresh.owner(uri, candidates)
        if not isinstance(owner, str):
            owner = (await self._claims()).owner(uri, candidates)
        if isinstance(owner, Refusal):
            raise owner
        return routes[owner], uri

    async def renamed(self, route: str, uris: Iterable[str]) -> Mapping[str, str]:
        """The qualified URI for each of a route's own that would not lead back to it as it is."""
        size = len(uris := set(uris)) * _NAME_BYTES
        candidates = await self._run(size, lambda: {uri: self._candidates(uri) for uri in uris})
        shared = {uri: routes for uri, routes in candidates.items() if route in routes and len(routes) > 1}
        astray = [uri for uri in uris if uri.startswith(QUALIFIED)]
        if shared:
            owner = (self._fresh() or await self._claims()).owner
            astray += await self._run(size, lambda: [it for it in shared if owner(it, shared[it]) != route])
        return {uri: qualified(route, uri) for uri in astray}

    async def contested(self, uris: Listed) -> set[str]:
        """Of a list of resources, those that another route could serve too."""
        if len(uris.items) + len(uris.failures) < 2 or not any(uris.items.values()):
            return set()
        claims = await self._claims(uris)
        return await self._run(claims.size * _NAME_BYTES, claims.contested)

    def _candidates(self, uri: str) -> list[str]:
        routes = self._parts.routes("resources")
        return [each.name for each in routes if each.policy.agent(self._principal).find("resource", uri)]

    def _fresh(self) -> Claims | None:
        claims = self._registry.claims.get(self._key)
        return claims if claims and self._registry.clock.monotonic() < claims.time + FRESH_SECONDS else None

    async def _claims(self, uris: Listed | None = None) -> Claims:
        """Asks the routes what they offer now, and remembers it."""
        uris = uris or await self._parts.listed(self._listing("resources/list"))
        templates = await self._parts.listed(self._listing("resources/templates/list"), without=uris.failures)
        known = self._registry.claims.get(self._key)
        offers, patterns = dict(known.offers if known else {}), lists.names_in(templates, "resourceTemplates")
        for route, names in lists.names_in(uris, "resources").items():
            offers[route] = Offer(
                names, patterns.get(route, offers[route].templates if route in offers else ())
            )
        claims = self._registry.claims[self._key] = Claims(offers, self._registry.clock.monotonic())
        return claims

    def _listing(self, method: str) -> Request:
        """A request for a list, in the caller's own era."""
        request = self._request
        meta = {key: value for key, value in request.message.meta.items() if key.startswith(META)}
        value = pieces.request(method, {"_meta": meta} if meta else {}, "resources")
        headers = {name: it for name, it in request.headers.items() if name not in _OF_ONE_REQUEST}
        message = Message(encode(value), value, "resources", method, value["params"], meta)
        return Request(message, headers | ({"mcp-method": method} if request.modern else {}), request.modern)
