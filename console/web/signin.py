"""Signing in, with a one-time link or through the issuer, and signing out."""

import re
import secrets
from typing import Final

from aiohttp import web

from console.services.review import local_operator
from console.web.backend import BACKEND
from console.web.oidc import Provider
from console.web.render import SESSION, Problem, link, page, redirect
from console.web.sessions import Session

ATTEMPT_SECONDS: Final = 600

# A path on this host, short enough for a cookie. Browsers read `//` and `/\` as the start of another host.
_OWN_PATH: Final = re.compile(r"/(?![/\\])[!-~]{0,2000}")

public, routes = web.RouteTableDef(), web.RouteTableDef()


def _destination(request: web.Request) -> str:
    wanted = request.query.get("next", "")
    return wanted if _OWN_PATH.fullmatch(wanted) else "/"


def _provider(request: web.Request) -> Provider:
    backend = request.app[BACKEND]
    if not backend.config.console.oidc:
        raise Problem(404, "Single sign-on is not set up", "The configuration has no console.oidc.")
    return Provider(backend.config.console.oidc, backend.sessions.url)


@public.get("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    if request.get(SESSION):
        return redirect(_destination(request))
    # Absolute, so that the attempt's cookie is set on the host that the issuer sends the browser back to.
    start = f"{backend.sessions.url}{link('/sign-in/start', next=_destination(request))}"
    return page(request, "sign_in", start=backend.config.console.oidc and start)


@public.get("/sign-in/link", allow_head=False)
async def follow_link(request: web.Request) -> web.Response:
    sessions, response = request.app[BACKEND].sessions, redirect("/")
    if sessions.redeem(request.query.get("code", "")):
        sessions.begin(response, Session(local_operator(), local_operator(), "approver"))
    elif not request.get(SESSION):
        raise Problem(403, "This link no longer works", "A link signs in once, within an hour.")
    return response


@public.get("/sign-in/start")
async def start(request: web.Request) -> web.Response:
    attempt = {name: secrets.token_urlsafe(48) for name in ("state", "nonce", "verifier")}
    response = redirect(await _provider(request).authorization_url(**attempt))
    attempt["next"] = _destination(request)
    request.app[BACKEND].sessions.keep(response, "attempt", attempt, ATTEMPT_SECONDS)
    return response


@public.get("/sign-in/callback", allow_head=False)
async def callback(request: web.Request) -> web.Response:
    provider, sessions, query = _provider(request), request.app[BACKEND].sessions, request.query
    attempt = sessions.kept(request, "attempt", ATTEMPT_SECONDS)
    if not attempt or query.get("state") != attempt["state"]:
        raise Problem(403, "This sign-in has expired", "It took too long, or began in another browser.")
    if "code" not in query:
        raise Problem(403, "The identity provider refused", query.get("error", "It sent no code."))
    response = redirect(attempt["next"])
    sessions.begin(response, await provider.session(query["code"], attempt["nonce"], attempt["verifier"]))
    sessions.forget(response, "attempt")
    return response


@routes.post("/sign-out")
async def sign_out(request: web.Request) -> web.Response:
    response = redirect("/sign-in")
    request.app[BACKEND].sessions.end(response, request[SESSION])
    return response
