"""Signing in, with a one-time link or through the issuer, and signing out."""

from typing import Any

from aiohttp import web

from console.operator import local_operator
from console.web.render import SESSION, SESSIONS, Problem, link, own_path, page, redirect
from console.web.sessions import LINK_SECONDS, Role, Session
from gateway.identity.principal import resolve
from gateway.identity.signin import SignIn
from schemas.config.console import Members, Oidc

public, routes = web.RouteTableDef(), web.RouteTableDef()


def _issuer(request: web.Request) -> tuple[Oidc, SignIn]:
    sessions = request[SESSIONS]
    if not sessions.oidc:
        raise Problem(404, "Single sign-on is not set up", "The configuration has no console.oidc.")
    return sessions.oidc, SignIn(sessions.oidc, str(sessions.url), sessions)


def _admitted(settings: Oidc, claims: dict[str, Any]) -> Session:
    """Gives whoever the issuer has signed in their role in the console."""
    held, subject = resolve(claims, settings.issuer, settings.preset, settings.claims), claims["sub"]
    name = held.name or subject
    person = subject if name == subject else f"{name} ({subject})"
    roles: dict[Role, Members] = {"approver": settings.approvers, "viewer": settings.viewers}
    for role, members in roles.items():
        if subject in members.people or held.roles & {*members.roles} or held.groups & {*members.groups}:
            return Session(person, name, role)
    found = f"roles {sorted(held.roles)} and groups {sorted(held.groups)}"
    detail = f"The ID token of {person} has {found}. Neither console.oidc.viewers nor approvers match."
    raise Problem(403, "You have no role in this console", detail)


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
    response = redirect(sessions.kept(request, "wanted", LINK_SECONDS).get("next", "/"))
    if sessions.redeem(request.query.get("code", "")):
        sessions.begin(request, response, Session(local_operator(), local_operator(), "approver"))
    elif not request.get(SESSION):
        raise Problem(403, "This link no longer works", "A link signs in once, within an hour.")
    if sessions.purposes(request, "wanted"):
        sessions.forget(response, "wanted")
    return response


@public.get("/sign-in/start")
async def start(request: web.Request) -> web.Response:
    _, issuer = _issuer(request)
    return await issuer.start(request, own_path(request.query.get("next")))


@public.get("/sign-in/callback", allow_head=False)
async def callback(request: web.Request) -> web.Response:
    settings, issuer = _issuer(request)
    claims, response = await issuer.finish(request)
    request[SESSIONS].begin(request, response, _admitted(settings, claims))
    return response


@routes.post("/sign-out")
async def sign_out(request: web.Request) -> web.Response:
    response = redirect("/sign-in")
    request[SESSIONS].end(response, request[SESSION])
    return response
