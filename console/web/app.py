"""The console's routes, and the one gate that every request for them passes."""

import ipaddress
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from console.web import alerts, calls, lineage, overview, signin, tools
from console.web.backend import BACKEND, Backend
from console.web.probes import Probe, add_probes
from console.web.render import SESSION, Problem, link, page, redirect
from infra.http import listening
from infra.reloading import reloading
from infra.store import StoreUnavailable
from schemas.config import Config
from schemas.errors import CustomsError

logger = logging.getLogger(__name__)

MAX_FORM_BYTES: Final = 256 * 1024
STOP_SECONDS: Final = 1

HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

# The posts that change nothing but the viewer's own session. Any other needs an approver.
_VIEWER_POSTS: Final = (lineage.follow_value, signin.sign_out)
_ANSWERING: Final = web.RequestKey("answering", bool)


@asynccontextmanager
async def serving(path: Path, config: Config, address: str, problem: Probe) -> AsyncIterator[str]:
    """Serves the probes, the metrics and the console, following the file. Gives the invitation to sign in."""
    app = add_probes(web.Application(client_max_size=MAX_FORM_BYTES), config, problem)
    app.router.add_static("/static", Path(__file__).with_name("static"))
    ungated = set(app.router.routes())
    app.add_routes(signin.public)
    public = set(app.router.routes())
    for module in (signin, overview, calls, lineage, alerts, tools):
        app.add_routes(module.routes)

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.route in ungated:
            return await handler(request)
        try:
            _check_host(request)
            if session := backend.sessions.current(request):
                request[SESSION] = session
            elif request.match_info.route not in public:
                return _to_sign_in(request)
            if request.method not in ("GET", "HEAD") and not request.match_info.http_exception:
                await _check_post(request)
            return await handler(request)
        except Exception as error:
            if request.get(_ANSWERING):  # too late for a page: the broken connection tells the browser
                raise
            shown = _explained(error)
            return page(request, "problem", shown.status, problem=shown)

    app.middlewares.append(gate)
    app.on_response_prepare.append(_add_headers)
    app[BACKEND] = backend = Backend(config, address)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=STOP_SECONDS)
    async with aclosing(backend), reloading(path, config, backend.reload), listening(runner, address):
        yield backend.sessions.invitation()


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    request[_ANSWERING] = True
    response.headers.update(HEADERS)
    response.headers["Cache-Control"] = "no-cache" if isinstance(response, web.FileResponse) else "no-store"


def _check_host(request: web.Request) -> None:
    """Refuses a foreign host name, which DNS rebinding needs. Any address is safe, at any forwarded port."""
    try:
        host = request.url.host or ""
        if host not in ("localhost", request.app[BACKEND].sessions.url.host):
            ipaddress.ip_address(host)
    except ValueError:
        detail = "To reach the console by this name, set console.url in the configuration."
        raise Problem(421, "The console is not served at this host", detail) from None


def _to_sign_in(request: web.Request) -> web.Response:
    if request.method not in ("GET", "HEAD"):
        raise Problem(401, "You are not signed in", "Nothing was changed. Sign in and try again.")
    return redirect(link("/sign-in", next=request.path_qs != "/" and request.raw_path))


async def _check_post(request: web.Request) -> None:
    session, own = request[SESSION], request.app[BACKEND].sessions.url
    try:
        token = str((await request.post()).get("csrf")).encode()
        origin = URL(request.headers.get("Origin", own))
    except (ValueError, LookupError):
        raise Problem(400, "The form cannot be read") from None
    from_here = origin == own or origin.raw_authority == request.host
    if not (from_here and secrets.compare_digest(token, session.csrf.encode())):
        raise Problem(403, "This request did not come from the console", "Reload the page and try again.")
    if session.role != "approver" and request.match_info.handler not in _VIEWER_POSTS:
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
        case CustomsError():
            return Problem(503, "That did not work", f"{error}.")
    logger.error("a console page failed", exc_info=error)
    return Problem(500, "The console failed", "Its log says where.")
