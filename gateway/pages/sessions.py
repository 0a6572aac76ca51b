"""Signs people in: at the company's issuer or, beside development tokens, with a one-time link."""

import secrets
from typing import Any

from aiohttp import web

from gateway.identity import development
from gateway.identity.issuers import names_of
from gateway.identity.principal import person_in, resolve
from gateway.identity.signin import ATTEMPT_SECONDS, SignIn
from gateway.pages.visit import Visit, Visitor
from gateway.shared import Shared, digest
from infra.http import Problem, redirect
from schemas.config import Config
from schemas.config.console import Oidc
from schemas.config.identity import Claims, Issuer


async def current(visit: Visit) -> Visitor | None:
    return await visit.shared.get(key, Visitor) if (key := _session_key(visit)) else None


async def start(visit: Visit, wanted: str) -> web.Response:
    """`wanted` is a path under /me."""
    if oidc := visit.config.console.oidc:
        return await SignIn(oidc, visit.home, visit.cookies).start(visit.request, visit.home + wanted)
    response = visit.page("sign_in", 401, development=visit.config.development_tokens)
    visit.cookies.keep(response, "wanted", {"next": visit.home + wanted}, ATTEMPT_SECONDS)
    return response


async def finish(visit: Visit) -> web.Response:
    if not (oidc := visit.config.console.oidc):
        raise Problem(403, "This sign-in has expired", "People no longer sign in at that issuer.")
    claims, response = await SignIn(oidc, visit.home, visit.cookies).finish(visit.request)
    return await _begin(visit, _visitor(visit, oidc, claims), response)


async def new_link(config: Config, shared: Shared, person: str, groups: list[str]) -> str:
    """A link that signs in, once, as the person of a development token."""
    code, csrf = secrets.token_urlsafe(), secrets.token_urlsafe()
    visitor = Visitor(development.ISSUER, person, person, frozenset(groups), csrf)
    await shared.put(f"code/{digest(code)}", visitor, ATTEMPT_SECONDS)
    return f"{config.base_url}/me/sign-in/link?code={code}"


async def follow_link(visit: Visit) -> web.Response:
    key = f"code/{digest(visit.request.query.get('code'))}"
    if not (visit.config.development_tokens and (visitor := await visit.shared.take(key, Visitor))):
        raise Problem(403, "This link no longer works", "A link signs in once, within ten minutes.")
    wanted = visit.cookies.kept(visit.request, "wanted", ATTEMPT_SECONDS).get("next", visit.home)
    visit.cookies.forget(response := redirect(wanted), "wanted")
    return await _begin(visit, visitor, response)


async def sign_out(visit: Visit) -> web.Response:
    visit.visitor = None
    await visit.shared.take(_session_key(visit), Visitor)
    return visit.say("You are signed out", "You may still be signed in at your identity provider.")


def _session_key(visit: Visit) -> str:
    seconds = visit.config.console.session_hours * 3600
    return str(visit.cookies.kept(visit.request, "session", seconds).get("key", ""))


def _visitor(visit: Visit, oidc: Oidc, claims: dict[str, Any]) -> Visitor:
    """Reads the ID token as the same issuer's access tokens are read, so that the two ids are equal."""
    alike = (issuer for issuer in visit.config.issuers if oidc.issuer in names_of(issuer))
    issuer = next(alike, None) or Issuer(issuer=oidc.issuer, preset=oidc.preset)
    paths = Claims(**issuer.claims.model_dump() | oidc.claims.model_dump(exclude_none=True))
    # What Okta calls `uid` in an access token is `sub` in an ID token.
    if not (person := person_in({"uid": claims["sub"], **claims}, issuer.preset, paths)):
        raise Problem(403, "The ID token names no person", "Check `claims.person` under console.oidc.")
    held = resolve(claims, issuer.issuer, issuer.preset, paths)
    email = str(claims.get("email", "")).casefold() if claims.get("email_verified") is True else ""
    return Visitor(issuer.issuer, person, held.name or person, held.groups, secrets.token_urlsafe(), email)


async def _begin(visit: Visit, visitor: Visitor, response: web.Response) -> web.Response:
    key, seconds = f"session/{secrets.token_hex(16)}", visit.config.console.session_hours * 3600
    await visit.shared.put(key, visitor, seconds)
    visit.cookies.keep(response, "session", {"key": key}, seconds)
    return response
