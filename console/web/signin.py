"""Signing in, with a one-time link or through the issuer, and signing out."""

import secrets
from typing import Final

from aiohttp import web

from console.operator import local_operator
from console.web.oidc import Provider
from console.web.render import SESSION, SESSIONS, Problem, link, own_path, page, redirect
from console.web.sessions import LINK_SECONDS, Session

ATTEMPT_SECONDS: Final = 600
MAX_ATTEMPTS: Final = 5  # in one browser at a time

public, routes = web.RouteTableDef(), web.RouteTableDef()


def _provider(request: web.Request) -> Provider:
    sessions = request[SESSIONS]
    if not sessions.oidc:
        raise Problem(404, "Single sign-on is not set up", "The configuration has no console.oidc.")
    return Provider(sessions.oidc, sessions.url)


@public.get("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    sessions, wanted = request[SESSIONS], own_path(request.query.get("next"))
    if request.get(SESSION):
        return redirect(wanted)
    # Absolute, so that the attempt's cookie is set on the host that the issuer sends the browser back to.
    start = f"{sessions.url}{link('/sign-in/start', next=wanted)}"
    response = page(request, "sign_in", start=sessions.oidc and start)
    # A one-time link comes from a terminal, so the browser remembers the page. It asks for icons unbidden.
    if not sessions.oidc and request.headers.get("Sec-Fetch-Dest", "document") == "document":
        sessions.keep(response, "wanted", {"next": wanted}, LINK_SECONDS)
    return response


@public.get("/sign-in/link", allow_head=False)
async def follow_link(request: web.Request) -> web.Response:
    sessions = request[SESSIONS]
    response = redirect((sessions.kept(request, "wanted", LINK_SECONDS) or {}).get("next", "/"))
    if sessions.redeem(request.query.get("code", "")):
        sessions.begin(request, response, Session(local_operator(), local_operator(), "approver"))
    elif not request.get(SESSION):
        raise Problem(403, "This link no longer works", "A link signs in once, within an hour.")
    if sessions.purposes(request, "wanted"):
        sessions.forget(response, "wanted")
    return response


@public.get("/sign-in/start")
async def start(request: web.Request) -> web.Response:
    """Each attempt has a cookie of its own, named by its state, so that two tabs can sign in at once."""
    sessions, state = request[SESSIONS], secrets.token_hex(16)
    attempt = {name: secrets.token_urlsafe(48) for name in ("nonce", "verifier")}
    response = redirect(await _provider(request).authorization_url(state, **attempt))
    for abandoned in sessions.purposes(request, "attempt-")[: 1 - MAX_ATTEMPTS]:
        sessions.forget(response, abandoned)
    attempt["next"] = own_path(request.query.get("next"))
    sessions.keep(response, f"attempt-{state}", attempt, ATTEMPT_SECONDS)
    return response


@public.get("/sign-in/callback", allow_head=False)
async def callback(request: web.Request) -> web.Response:
    provider, sessions, query = _provider(request), request[SESSIONS], request.query
    attempt = sessions.kept(request, purpose := f"attempt-{query.get('state')}", ATTEMPT_SECONDS)
    if not attempt:
        raise Problem(403, "This sign-in has expired", "It took too long, or began in another browser.")
    if "code" not in query:
        raise Problem(403, "The identity provider refused", query.get("error", "It sent no code."))
    session = await provider.session(query["code"], attempt["nonce"], attempt["verifier"])
    sessions.begin(request, response := redirect(attempt["next"]), session)
    sessions.forget(response, purpose)
    return response


@routes.post("/sign-out")
async def sign_out(request: web.Request) -> web.Response:
    response = redirect("/sign-in")
    request[SESSIONS].end(response, request[SESSION])
    return response
