"""The one gate that every request for a page passes: its host, its session, and for a post its origin."""

import ipaddress
import logging
import secrets
from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from console.web import access, alerts, calls, filters, lineage, overview, signin, tools
from console.web.backend import BACKEND
from console.web.render import FORM_PAGE, SESSION, SESSIONS, Problem, link, page, redirect
from infra.store import StoreUnavailable
from schemas.errors import ConfigError, CustomsError

logger = logging.getLogger(__name__)

HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

ROUTES: Final = [
    route for module in (overview, calls, filters, lineage, alerts, tools, access) for route in module.routes
]

_OPEN_POSTS: Final = (lineage.follow_value, signin.sign_out)  # any other needs an approver
_ANSWERING: Final = web.RequestKey("answering", bool)


def add_pages(app: web.Application) -> None:
    """Adds the console's pages, behind a sign-in."""
    app.router.add_static("/static", Path(__file__).with_name("static"))
    ungated = set(app.router.routes())
    app.add_routes(signin.public)
    public = set(app.router.routes())
    app.add_routes([*signin.routes, *ROUTES])

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.route in ungated:
            return await handler(request)
        request[SESSIONS] = app[BACKEND].sessions
        try:
            _check_host(request)
            if session := request[SESSIONS].current(request):
                request[SESSION] = session
            elif request.match_info.route not in public:
                return _to_sign_in(request)
            if request.method not in ("GET", "HEAD") and not request.match_info.http_exception:
                await _check_post(request, request.match_info.handler in _OPEN_POSTS)
            return await handler(request)
        except Exception as error:
            if request.get(_ANSWERING):  # too late for a page: the broken connection tells the browser
                raise
            problem, (template, values) = _explained(error), request.get(FORM_PAGE, ("problem", {}))
            return page(request, template, problem.status, problem=problem, **values)

    app.middlewares.append(gate)
    app.on_response_prepare.append(_add_headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    request[_ANSWERING] = True
    response.headers.update(HEADERS)
    response.headers["Cache-Control"] = "no-cache" if isinstance(response, web.FileResponse) else "no-store"


def _check_host(request: web.Request) -> None:
    """Refuses a foreign host name, which DNS rebinding needs. Any address is safe, at any forwarded port."""
    try:
        host = request.url.host or ""
        if host not in ("localhost", request[SESSIONS].url.host):
            ipaddress.ip_address(host)
    except ValueError:
        detail = "To reach the console by this name, set console.url in the configuration."
        raise Problem(421, "The console is not served at this host", detail) from None


def _to_sign_in(request: web.Request) -> web.Response:
    if request.method not in ("GET", "HEAD"):
        raise Problem(401, "You are not signed in", "Nothing was changed. Sign in and try again.")
    return redirect(link("/sign-in", next=request.path_qs != "/" and request.raw_path))


async def _check_post(request: web.Request, open_to_all: bool) -> None:
    session, own = request[SESSION], request[SESSIONS].url
    try:
        token = str((await request.post()).get("csrf")).encode()
        origin = URL(request.headers.get("Origin", own))
    except (ValueError, LookupError):
        raise Problem(400, "The form cannot be read") from None
    from_here = origin == own or origin.raw_authority == request.host
    if not (from_here and secrets.compare_digest(token, session.csrf.encode())):
        raise Problem(403, "This request did not come from the console", "Reload the page and try again.")
    if session.role != "approver" and not open_to_all:
        raise Problem(403, "Only an approver can do this", "You are signed in as a viewer.")


def _explained(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case web.HTTPNotFound():
            return Problem(404, "There is no such page")
        case web.HTTPException():
            return Problem(error.status, error.reason)
        case StoreUnavailable():
            return Problem(503, "The store is away", f"{error}. The gateway goes on deciding and recording.")
        case ConfigError():
            return Problem(400, "That did not work", f"{error}.")
        case CustomsError():
            return Problem(503, "That did not work", f"{error}.")
    logger.error("a console page failed", exc_info=error)
    return Problem(500, "The console failed", "Its log says where.")
