"""Tool definitions under review. These pages work while the store is away.

Names travel in each form's URL, percent-encoded, since a form field would show them with their escapes.
"""

import asyncio
from contextlib import suppress
from typing import Final

from aiohttp import web

from console.services import alerts
from console.services.review import NotWaiting, ToolState, distinct
from console.web.backend import BACKEND, OPTIONAL_SECONDS
from console.web.render import SESSION, Problem, done, link, page
from schemas.errors import CustomsError

MAX_LISTED: Final = 1000
MAX_HISTORY: Final = 50

_DONE: Final = {
    "approve": "Approved. Agents get this definition within seconds.",
    "reject": "Rejected. Agents do not get this definition.",
    "quarantine": "Quarantined. The tool is withheld from every list and call.",
    "release": "The quarantine has ended.",
}

routes = web.RouteTableDef()


@routes.get("/tools")
async def list_tools(request: web.Request) -> web.Response:
    review, word = await request.app[BACKEND].review(), request.query.get("name", "").strip().casefold()
    states = await asyncio.to_thread(review.tools)
    tools = distinct(state for state in states if word in f"{state.route}/{state.tool}".casefold())
    listed = list(tools.items())[:MAX_LISTED]
    return page(request, "tools", tools=listed, total=len(tools), suspended=review.suspensions())


async def _named(request: web.Request) -> list[ToolState]:
    review, query = await request.app[BACKEND].review(), request.query
    states = await asyncio.to_thread(review.tools, query.get("route", ""), query.get("tool", ""))
    if not states:
        raise Problem(404, "The gateway has not seen this tool", "A tool appears once its server lists it.")
    return states


async def review_link(request: web.Request, route: str, tool: str) -> str | None:
    """The address of a tool's page, if the gateway has seen that tool."""
    known = await asyncio.to_thread((await request.app[BACKEND].review()).tools, route, tool)
    return link("/tools/review", route=route, tool=tool) if known else None


@routes.get("/tools/review")
async def one_tool(request: web.Request) -> web.Response:
    backend, states = request.app[BACKEND], await _named(request)
    review, alike, taken = await backend.review(), distinct(states), None
    versions = [
        (state, people, await asyncio.to_thread(review.diff, state)) for state, people in alike.items()
    ]
    tool = versions[0][0]
    with suppress(CustomsError):
        about = {"route": [tool.route], "target": [tool.tool]}
        taken = await backend.store.ask(alerts.history, MAX_HISTORY + 1, about, seconds=OPTIONAL_SECONDS)
    changed = max(state.time for state in states).isoformat()
    return page(
        request, "tool", tool=tool, versions=versions, changed=changed, history=taken, most=MAX_HISTORY
    )


@routes.post("/tools/{action:approve|reject|quarantine|release}")
async def decide(request: web.Request) -> web.Response:
    backend, form, action = request.app[BACKEND], await request.post(), request.match_info["action"]
    review, person, reason = await backend.review(), request[SESSION].person, str(form.get("reason", ""))
    async with backend.deciding:
        states = await _named(request)
        route, tool, held = states[0].route, states[0].tool, states[0].state == "quarantined"
        changed = max(state.time for state in states).isoformat()
        back = link("/tools/review", route=route, tool=tool)
        if action in ("approve", "reject"):
            try:
                await review.decide(
                    route, tool, str(form.get("digest", "")), action == "approve", person, reason
                )
            except NotWaiting:
                nothing = "Nothing was approved" if action == "approve" else "Nothing was rejected"
                detail = f"{nothing}. Open the tool again to see what its server offers now."
                raise Problem(409, "That definition no longer waits for review", detail) from None
        elif held and action == "release" and form.get("changed") not in (None, changed):
            return done(request, back, "", "Not released: the tool has changed since the page showed it.")
        elif not (held and action == "quarantine"):
            await review.quarantine(route, tool, action == "quarantine", person, reason)
    return done(request, back, _DONE[action], review.caution(reason))
