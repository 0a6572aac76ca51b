"""Suspended agents and people. This works while the store is away.

Names travel in each form's URL, percent-encoded, since a form field would show them with their escapes.
"""

from contextlib import suppress

from aiohttp import web

from console.services import people
from console.web.backend import BACKEND, OPTIONAL_SECONDS
from console.web.render import SESSION, Problem, done, own_path, page
from infra.store import StoreUnavailable

routes = web.RouteTableDef()


@routes.get("/access")
async def list_suspensions(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    agents = sorted({agent for route in backend.config.routes.values() for agent in route.agents})
    suspended = (await backend.review()).suspensions()
    return page(request, "access", suspended=suspended, offered={"agent": dict.fromkeys(agents, "")})


@routes.post("/{group:agents|people}/{action:suspend|resume}")
async def suspend(request: web.Request) -> web.Response:
    backend, form, query = request.app[BACKEND], await request.post(), request.query
    kind = "agent" if request.match_info["group"] == "agents" else "person"
    active, reason = request.match_info["action"] == "suspend", str(form.get("reason", ""))
    if not (name := query.get(kind) or str(form.get(kind, "")).strip()):
        raise Problem(400, f"No {kind} was named")
    warning = ""
    if kind == "person" and kind not in query:  # typed, so it may be a display name
        found = None
        with suppress(StoreUnavailable):
            found = await backend.store.ask(people.one, name, seconds=OPTIONAL_SECONDS)
        name = found or name
        warning = "" if found else "No call of theirs was found: check that this is their id. "
    review, back = await backend.review(), own_path(query.get("back"), "/access")
    async with backend.deciding:
        current = review.suspensions().get((kind, name))
        if current and not active and form.get("since") not in (None, current.time.isoformat()):
            return done(request, back, "", "Not resumed: this is a newer suspension than the page showed.")
        if current and active and current.reason != review.masked(reason):
            return done(request, back, "", "Already suspended, for the reason shown. Yours was not recorded.")
        if not (current and active):
            await review.suspend(kind, name, active, request[SESSION].person, reason)
    text = f"Suspended. The {kind}'s calls are refused." if active else "The suspension has ended."
    return done(request, back, text, warning + review.caution(reason))
