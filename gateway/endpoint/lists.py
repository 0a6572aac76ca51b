"""Merges the lists and greetings of an endpoint's routes, and gives each thing the name that it has there."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any, Final, NamedTuple

from gateway.endpoint.resources import QUALIFIED, qualified
from gateway.inspection.stand_ins import EXPLANATION
from gateway.protocol.jsontext import Members, get, members, parsed
from schemas.config.routes import MAX_NAME_CHARACTERS

PAGE_ITEMS: Final = 2000  # large, since many clients read only the first page
# In a result's `_meta`: what the list lacks, and why.
OMITTED: Final = "customs/omitted"

_FIELDS: Final = {"tools": "name", "prompts": "name", "resources": "uri", "resourceTemplates": "uriTemplate"}


class Listed(NamedTuple):
    """What the routes have listed."""

    items: dict[str, list[Members]]  # by route
    failures: dict[str, str]  # why a route has not


def route_of(name: str, routes: Iterable[str]) -> str | None:
    """The route whose tool or prompt has this name at the endpoint. The longest name that fits decides."""
    return max((route for route in routes if name.startswith(f"{route}_")), key=len, default=None)


def names_in(listed: Listed, key: str) -> dict[str, list[str]]:
    return {
        route: [str(parsed(item.get(_FIELDS[key]))) for item in items]
        for route, items in listed.items.items()
    }


def merged(
    listed: Listed, key: str, routes: Iterable[str], start: int, contested: Container[str] = ()
) -> Members:
    """One page of the endpoint's list. A URI that several could serve is given with its route."""
    field, names, items = _FIELDS[key], names_in(listed, key), []
    omitted = [{"route": route, "reason": reason} for route, reason in listed.failures.items()]
    owners = Counter(name for each in names.values() for name in set(each))
    for route, own_items in listed.items.items():
        rivals = [other for other in routes if other.startswith(f"{route}_")]
        for item, name in zip(own_items, names[route], strict=True):
            if field != "name":
                is_ambiguous = owners[name] > 1 or name in contested or name.startswith(QUALIFIED)
                items.append(item | {field: qualified(route, name)} if is_ambiguous else item)
            elif len(full := f"{route}_{name}") > MAX_NAME_CHARACTERS:
                omitted.append(
                    {"route": route, "reason": f"{full} has over {MAX_NAME_CHARACTERS} characters"}
                )
            elif rivals and (rival := route_of(full, rivals)):
                omitted.append({"route": route, "reason": f"{full} would be a name of the route {rival}"})
            else:
                items.append(item | {field: full})
    page: Members = {key: items[start : start + PAGE_ITEMS]}
    page |= {"nextCursor": str(start + PAGE_ITEMS)} if len(items) > start + PAGE_ITEMS else {}
    return page | ({"_meta": {OMITTED: omitted}} if omitted else {})


def greeting(greetings: Mapping[str, Members], failures: Mapping[str, str], modern: bool) -> Members:
    """The capabilities and instructions of the whole. Lists are always offered, as a server may be late."""
    offers = [parsed(each.get("capabilities")) for each in greetings.values()]
    capabilities: dict[str, Any] = {noun: {"listChanged": True} for noun in ("tools", "prompts", "resources")}
    capabilities |= {
        name: {} for name in ("completions", "logging") if any(get(each, name) is not None for each in offers)
    }
    if any(get(each, "resources", "subscribe") for each in offers):
        capabilities["resources"]["subscribe"] = True
    for extensions in (members(get(each, "extensions")) for each in offers if modern):
        capabilities |= {"extensions": capabilities.get("extensions", {}) | extensions} if extensions else {}
    said = {route: str(parsed(each.get("instructions")) or "") for route, each in greetings.items()}
    paragraphs = [
        f"About the tools whose names start with {route}_:\n{own}"
        for route, text in said.items()
        if (own := text.removesuffix(EXPLANATION).strip())
    ]
    paragraphs += [f"The server {route} is not available at present." for route in failures]
    paragraphs += [EXPLANATION] if any(text.endswith(EXPLANATION) for text in said.values()) else []
    return {"capabilities": capabilities} | ({"instructions": "\n\n".join(paragraphs)} if paragraphs else {})
