"""Tool definitions under review, and suspended agents. These work while the store is away.

Names travel in each form's URL, percent-encoded, since a form field would show them with their escapes.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Final

from aiohttp import web

from console.web.alerts import history
from console.web.backend import BACKEND
from console.web.render import SESSION, Problem, link, page, redirect
from schemas.errors import CustomsError, Unrecordable

if TYPE_CHECKING:
    from console.services.review import ToolState

HISTORY_SECONDS: Final = 3
MAX_LISTED: Final = 1000

_URGENCY: Final = ("poisoned", "changed", "pending", "quarantined", "pinned")

routes = web.RouteTableDef()


def _distinct(states: list["ToolState"]) -> list[tuple["ToolState", int]]:
    """The most urgent first, each with how many people's catalogues are in that very state."""
    latest, people = {}, Counter[tuple[str, ...]]()
    for state in sorted(states, key=lambda state: state.time):
        key = (state.route, state.tool, state.state, state.pinned, state.waiting)
        latest[key] = replace(state, person="")
        people[key] += bool(state.person)
    order = sorted(latest, key=lambda key: (_URGENCY.index(key[2]) if key[2] in _URGENCY else 0, key))
    return [(latest[key], people[key]) for key in order]


@routes.get("/tools")
async def list_tools(request: web.Request) -> web.Response:
    review, word = await request.app[BACKEND].review(), request.query.get("name", "").strip().casefold()
    states = await asyncio.to_thread(review.tools)
    tools = _distinct([state for state in states if word in f"{state.route}/{state.tool}".casefold()])
    return page(request, "tools", tools=tools[:MAX_LISTED], total=len(tools), suspended=review.suspensions())


async def _named(request: web.Request) -> list["ToolState"]:
    review, name = (
        await request.app[BACKEND].review(),
        (request.query.get("route"), request.query.get("tool")),
    )
    states = [state for state in await asyncio.to_thread(review.tools) if (state.route, state.tool) == name]
    if not states:
        raise Problem(404, "The gateway has not seen this tool", "A tool appears once its server lists it.")
    return states


@routes.get("/tools/review")
async def one_tool(request: web.Request) -> web.Response:
    backend, states = request.app[BACKEND], _distinct(await _named(request))
    review, tool, taken = await backend.review(), states[0][0], None
    versions = [(state, people, await asyncio.to_thread(review.diff, state)) for state, people in states]
    with suppress(TimeoutError, CustomsError):
        async with asyncio.timeout(HISTORY_SECONDS):
            taken = await history(backend, route=tool.route, target=tool.tool)
    return page(request, "tool", tool=tool, versions=versions, history=taken)


@routes.post("/tools/{action:approve|quarantine|release}")
async def decide(request: web.Request) -> web.Response:
    review, form, tool = await request.app[BACKEND].review(), await request.post(), (await _named(request))[0]
    action, person = request.match_info["action"], request[SESSION].person
    if action != "approve":
        reason = str(form.get("reason", ""))
        await review.quarantine(tool.route, tool.tool, action == "quarantine", person, reason)
    else:
        try:
            await review.approve(tool.route, tool.tool, str(form.get("digest", "")), person)
        except Unrecordable:
            raise
        except CustomsError:
            detail = "Nothing was approved. Open the tool again to see what its server offers now."
            raise Problem(409, "That definition no longer waits for review", detail) from None
    return redirect(link("/tools/review", route=tool.route, tool=tool.tool, done=action))


@routes.post("/agents/{action:suspend|resume}")
async def suspend(request: web.Request) -> web.Response:
    review, action = await request.app[BACKEND].review(), request.match_info["action"]
    if not (agent := request.query.get("agent")):
        raise Problem(400, "No agent was named")
    reason = str((await request.post()).get("reason", ""))
    await review.suspend(agent, action == "suspend", request[SESSION].person, reason)
    return redirect(link("/tools", done=action))
