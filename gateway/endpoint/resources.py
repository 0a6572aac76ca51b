"""Finds the route that a resource's URI belongs to, from what the routes list. None can take another's."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.refusal import INVALID_PARAMS, Refusal
from schemas.globs import Globs

REMEMBER_SECONDS = 60
MAX_REMEMBERED_NAMES = 500_000
MAX_TEMPLATES = 1000  # of one route, that URIs are matched against

_VARIABLE = re.compile(r"\{[^{}]*\}")


class Claims(NamedTuple):
    """The URIs and templates that each route lists for one person's agent."""

    uris: Mapping[str, Sequence[str]]
    templates: Mapping[str, Sequence[str]]
    unknown: Sequence[str]  # the routes that did not answer

    @property
    def size(self) -> int:
        return min(1 + sum(map(len, (*self.uris.values(), *self.templates.values()))), MAX_REMEMBERED_NAMES)

    def owner(self, uri: str, candidates: Sequence[str]) -> str:
        """Of the routes that may serve the URI, the only one that lists it, its template or its scheme."""
        if absent := [route for route in candidates if route in self.unknown]:
            raise _unclear(f"it could be {absent[0]}'s, which is not available", absent[0])
        scheme = f"{uri.partition(':')[0]}:"
        for claims in (
            lambda route: (
                uri in self.templates.get(route, ()) and bool(_VARIABLE.search(uri))
            ),  # a completion
            # Listing a URI counts no more than a template, or one could take a URI from another's template.
            lambda route: uri in self.uris.get(route, ()) or uri in self._fitting(route),
            lambda route: any(each.startswith(scheme) for each in self._all(route)),
        ):
            if len(owners := list(filter(claims, candidates))) == 1:
                return owners[0]
            if owners:
                raise _unclear(f"both {owners[0]} and {owners[1]} could serve it", owners[0])
        raise _unclear("no server here lists it", candidates[0])

    def contested(self) -> set[str]:
        """The URIs that one route lists and another's template fits."""
        globs = {route: self._fitting(route) for route, templates in self.templates.items() if templates}
        return {
            uri
            for route, uris in self.uris.items()
            for uri in uris
            if any(uri in fitting for other, fitting in globs.items() if other != route)
        }

    def _fitting(self, route: str) -> Globs[None]:
        return Globs.of(_VARIABLE.sub("*", each) for each in self.templates.get(route, ())[:MAX_TEMPLATES])

    def _all(self, route: str) -> list[str]:
        return [*self.uris.get(route, ()), *self.templates.get(route, ())]


def _unclear(cause: str, example: str) -> Refusal:
    reason = f"this resource has no one server, since {cause}. Name one, as in customs://{example}/<uri>"
    return Refusal("resource.unknown", reason, code=INVALID_PARAMS, advice_on="")
