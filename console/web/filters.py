"""The filter forms: reading them, keeping them when that fails, and what they offer as you type."""

from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime
from typing import Any, Final

from aiohttp import web

from console.parsing import parse_time
from console.services import people, queries
from console.services.queries import Filter
from console.web.backend import BACKEND
from console.web.render import FORM_PAGE, Problem
from infra.store import Store
from schemas.alerts import RULES
from schemas.config import Config
from schemas.events import STRENGTH

MAX_OFFERED: Final = 100  # for each field

routes = web.RouteTableDef()


def given_time(query: Mapping[str, str], name: str) -> datetime | None:
    text = query.get(name, "").strip()
    try:
        return parse_time(text, end=name == "until") if text else None
    except ValueError as error:
        raise Problem(400, f"“{name}” cannot be read", f"{error}.") from None


def read_filter(query: Mapping[str, str]) -> Filter:
    given: dict[str, Any] = {f.name: query[f.name] for f in fields(Filter) if query.get(f.name, "").strip()}
    given |= {name: given_time(query, name) for name in ("since", "until")}
    if given["since"] and given["until"] and given["since"] > given["until"]:
        raise Problem(400, "That time range is empty", "“since” must come before “until”.")
    for name, known in (("decision", STRENGTH), ("direction", queries.DIRECTIONS)):
        if given.get(name) not in (None, *known):
            raise Problem(400, f"There is no such {name}", f"Choose one of {', '.join(known)}.")
    return Filter(**given)


async def form_values(request: web.Request, template: str, **values: Any) -> dict[str, Any]:
    """The values for a page's form. From now on a problem is shown under that form, as it was filled in."""
    backend, query = request.app[BACKEND], request.query
    values |= {"chosen": {name: query[name] for name in values.pop("fields") if query.get(name, "").strip()}}
    request[FORM_PAGE] = (template, values)
    values["suspended"] = (await backend.review()).suspensions()
    values["offered"] = await backend.store.ask(_offered, backend.config)
    return values


def _offered(store: Store, config: Config) -> dict[str, dict[str, str]]:
    """For each field, the values of late, with a label where one helps."""
    [recent] = store.query(
        f"""SELECT groupUniqArray({MAX_OFFERED})(agent) AS agents,
            groupUniqArray({MAX_OFFERED})(splitByChar('\\t', cause)[3]) AS rules
        FROM (SELECT agent, cause FROM summaries ORDER BY call_id DESC LIMIT {people.RECENT_CALLS})"""
    )
    agents = {*recent["agents"], *(agent for route in config.routes.values() for agent in route.agents)}
    return {
        "person": _people(store, ""),
        "agent": dict.fromkeys(sorted(agents), ""),
        "rule": dict.fromkeys(sorted({*recent["rules"], *(rule for rule in RULES if "*" not in rule)}), ""),
    }


def _people(store: Store, part: str) -> dict[str, str]:
    return {row["person"]: row["name"] for row in people.latest(store, MAX_OFFERED, part)}


@routes.get("/people.json")
async def offer_people(request: web.Request) -> web.Response:
    """The people whose id or name holds what has been typed, however long ago they called."""
    return web.json_response(
        await request.app[BACKEND].store.ask(_people, request.query.get("part", "").strip())
    )
