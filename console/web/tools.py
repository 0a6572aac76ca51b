"""Tool definitions under review, and suspended agents. These work while the store is away.

Names travel in each form's URL, percent-encoded, since a form field would show them with their escapes.
"""

import asyncio
from contextlib import suppress
from typing import Final

from aiohttp import web

from console.services.review import ToolState, distinct
from console.web.alerts import history
from console.web.backend import BACKEND
from console.web.render import SESSION, Problem, link, page, redirect
from schemas.errors import CustomsError, Unrecordable

HISTORY_SECONDS: Final = 3
MAX_LISTED: Final = 1000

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
    states = await asyncio.to_thread(review.tool, query.get("route", ""), query.get("tool", ""))
    if not states:
        raise Problem(404, "The gateway has not seen this tool", "A tool appears once its server lists it.")
    return states


@routes.get("/tools/review")
async def one_tool(request: web.Request) -> web.Response:
    backend, states = request.app[BACKEND], list(distinct(await _named(request)).items())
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
