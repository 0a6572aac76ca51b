"""Finds the route that a resource's URI belongs to, from what the routes list. None can take another's."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gateway.protocol.jsontext import Path, get, parse_tolerantly
from gateway.refusal import INVALID_PARAMS, Refusal
from schemas.globs import Globs

FRESH_SECONDS = 60
MAX_REMEMBERED_NAMES = 500_000
MAX_TEMPLATES = 1000  # of one route, that URIs are matched against
QUALIFIED = "customs://"

_WEB = ("https://", "http://")
_SURROGATE = re.compile("[\ud800-\udfff]")  # which cannot be written again
_VARIABLE = re.compile(r"\{[^{}]*\}")


def qualified(route: str, uri: str) -> str:
    return f"{QUALIFIED}{route}/{uri}"


def unqualified(uri: str) -> tuple[str, str]:
    """The route and its own URI, for a resource that several routes have; otherwise no route."""
    route, _, own = uri.removeprefix(QUALIFIED).partition("/")
    return (route, own) if uri.startswith(QUALIFIED) else ("", uri)


def uris_in(data: bytes) -> dict[Path, str]:
    """Those in a reply that a caller would read from the endpoint. A link to the web it fetches itself."""
    reply, found = parse_tolerantly(data or b"{}"), dict[Path, str]()
    result: Path = ("result", "result") if get(reply, "result", "result") else ("result",)  # a task's
    for key, inside in (("contents", ()), ("content", ()), ("messages", ("content",))):
        for index in range(len(items) if isinstance(items := get(reply, *result, key), list) else 0):
            path: Path = (*result, key, index, *inside)
            if isinstance(uri := get(reply, *path, "uri"), str) and not _SURROGATE.search(uri):
                is_link = get(reply, *path, "type") == "resource_link" and not uri.startswith(_WEB)
                found |= {(*path, "uri"): uri} if is_link or key == "contents" else {}
    return found


class Offer:
    """The URIs and templates that one route lists."""

    def __init__(self, uris: Sequence[str], templates: Sequence[str]) -> None:
        self.uris, self.templates = set(uris), templates
        self.fitting = Globs.of(_VARIABLE.sub("*", each) for each in templates[:MAX_TEMPLATES])
        self.schemes = {each.partition(":")[0] for each in (*uris, *templates)}


class Claims(NamedTuple):
    """What each route offers one person's agent. One that is down keeps what it last offered, if anything."""

    offers: Mapping[str, Offer]
    time: float

    @property
    def size(self) -> int:
        names = sum(len(offer.uris) + len(offer.templates) for offer in self.offers.values())
        return min(1 + names, MAX_REMEMBERED_NAMES)

    def owner(self, uri: str, candidates: Sequence[str]) -> str | Refusal:
        """Of the routes that may serve the URI, the only one that lists it, its template or its scheme."""

        def those(claims: Callable[[Offer], object]) -> list[str]:
            return [route for route in candidates if route in self.offers and claims(self.offers[route])]

        # A completion names a template. Listing a URI counts no more than a template that fits it, or one
        # route could take a URI from another's template.
        owners = those(lambda offer: _VARIABLE.search(uri) and uri in offer.templates)
        owners = owners or those(lambda offer: uri in offer.uris or uri in offer.fitting)
        if not owners and (absent := [route for route in candidates if route not in self.offers]):
            return _unclear(f"it could be {absent[0]}'s, which is not available", absent[0])
        owners = owners or those(lambda offer: uri.partition(":")[0] in offer.schemes)
        if len(owners) > 1:
            return _unclear(f"both {owners[0]} and {owners[1]} could serve it", owners[0])
        return owners[0] if owners else _unclear("no server here lists it", candidates[0])

    def contested(self) -> set[str]:
        """The URIs that one route lists, and another lists too or has a template for."""
        return {
            uri
            for offer in self.offers.values()
            for other in self.offers.values()
            for uri in (offer.uris if other is not offer else ())
            if uri in other.uris or (other.templates and uri in other.fitting)
        }


def _unclear(cause: str, example: str) -> Refusal:
    reason = f"this resource has no one server, since {cause}. Name one, as in {qualified(example, '<uri>')}"
    return Refusal("resource.unknown", reason, code=INVALID_PARAMS, advice_on="")
