"""The people's own pages, under `<public_url>/me`. They know a person by their sign-in, never by a token."""

import asyncio
import logging
from importlib.resources import files
from typing import Final
from urllib.parse import parse_qsl, quote

from aiohttp import web
from yarl import URL

from gateway.connections.records import settings_of
from gateway.pages import approve, connect, sessions
from gateway.pages.visit import Visit, equal
from gateway.refusal import Refusal
from gateway.registry import Registry
from infra.http import Problem, read_at_most
from infra.tasks import in_background
from schemas.errors import CustomsError

logger = logging.getLogger(__name__)

MAX_FORM_BYTES, FORM_SECONDS = 64 * 1024, 10
MAX_PATH_CHARACTERS: Final = 200

# There is no `form-action`: browsers apply it to the redirect that follows consent.
HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src data:; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


async def serve(registry: Registry, request: web.BaseRequest, path: list[str]) -> web.Response:
    visit = Visit(request, registry.in_force)
    try:
        visit.in_force.site.check({"host": request.headers.get("Host", "")})
        if (response := await _public(visit, path)) is None:
            response = await _signed_in(registry, visit, path)
    except Problem as problem:
        response = visit.say(problem.title, problem.detail, problem.status)
    except Refusal as refusal:
        response = visit.say("This page is not served here", refusal.reason, refusal.status)
    except CustomsError as error:
        logger.warning("%s", error)
        response = visit.say("Customs cannot do that now", "Its storage is away. Try again soon.", 503)
    response.headers.update(HEADERS)
    return response


async def _public(visit: Visit, path: list[str]) -> web.Response | None:
    match visit.request.method, *path:
        case "GET", "style.css":
            return web.Response(
                text=files(__name__).joinpath("style.css").read_text(), content_type="text/css"
            )
        case "GET", "client", route:
            return connect.client_document(visit, route)
        case "GET", "sign-in", "callback":
            return await sessions.finish(visit)
        case "GET", "sign-in", "link":
            return await sessions.follow_link(visit)
    return None


async def _signed_in(registry: Registry, visit: Visit, path: list[str]) -> web.Response:
    visit.visitor, method = await sessions.current(visit), visit.request.method
    if not visit.visitor:
        if method != "GET" or path[:1] == ["callback"]:
            raise Problem(401, "You are not signed in", "Nothing was changed. Open the link again.")
        return await sessions.start(
            visit, "".join(f"/{quote(segment, errors='replace')}" for segment in path)[:MAX_PATH_CHARACTERS]
        )
    if method == "POST":
        await _read_form(visit)
    # A browser drops its request at a second click. A change that has been recorded must still be made.
    return await asyncio.shield(in_background(_page(registry, visit, path)))


async def _page(registry: Registry, visit: Visit, path: list[str]) -> web.Response:
    suspension = registry.control.get(("person_suspension", visit.who.person))
    match visit.request.method, *path:
        case "POST", "sign-out":
            return await sessions.sign_out(visit)
        case _ if suspension and suspension.data["active"]:
            raise Problem(403, "You are suspended", "An operator of Customs can end that.")
        case ("GET",):
            return await _home(visit)
        case "GET", "connect", link:
            return await connect.ask(visit, link)
        case "POST", "connect", link:
            return await connect.agree(visit, link)
        case "GET", "callback", route:
            return await connect.come_back(visit, route)
        case "GET", "approvals", request_id:
            return await approve.show(visit, request_id)
        case "POST", "approvals", request_id:
            return await approve.decide(visit, request_id)
        case "POST", "forget":
            return await approve.forget(visit)
        case "POST", "key":
            return await connect.paste_key(visit)
        case "POST", "disconnect":
            return await connect.disconnect(visit)
    raise Problem(404, "There is no such page")


async def _read_form(visit: Visit) -> None:
    try:
        async with asyncio.timeout(FORM_SECONDS):
            body = await read_at_most(visit.request.content, MAX_FORM_BYTES)
    except (TimeoutError, web.RequestPayloadError):
        body = None
    if body is None:
        raise Problem(400, "The form cannot be read", f"It may hold at most {MAX_FORM_BYTES} bytes.")
    visit.form, own = dict(parse_qsl(body.decode(errors="replace"))), str(URL(visit.home).origin())
    if visit.request.headers.get("Origin", own) != own or not equal(
        visit.form.get("csrf", ""), visit.who.csrf
    ):
        raise Problem(403, "This request did not come from your page", "Reload the page and try again.")


async def _home(visit: Visit) -> web.Response:
    routes = visit.config.routes.items()
    return visit.page(
        "home",
        connections=await connect.own_connections(visit),
        waiting=await approve.waiting_for(visit),
        allowed=await approve.own_destinations(visit),
        is_current=visit.in_force.connections.is_current,
        keyed=[name for name, route in routes if (settings := settings_of(route)) and settings.takes_key],
    )
