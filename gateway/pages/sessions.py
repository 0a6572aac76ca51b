"""Signs people in: at the company's issuer or, beside development tokens, with a one-time link."""

import secrets
from typing import Any, Final

import orjson
from aiohttp import web

from gateway.identity import development
from gateway.identity.issuers import names_of
from gateway.identity.principal import person_in, resolve
from gateway.identity.signin import SignIn
from gateway.pages.visit import Visit, Visitor, redirect
from gateway.shared import Shared, digest
from infra.http import Problem
from schemas.config import Config
from schemas.config.console import Oidc
from schemas.config.identity import Claims, Issuer

ATTEMPT_SECONDS: Final = 600


async def current(visit: Visit) -> Visitor | None:
    name = visit.cookie("session")
    visitor = await visit.shared.get(visit.session_key(name), Visitor) if name else None
    oldest = visit.shared.clock.time() - visit.config.console.session_hours * 3600
    return visitor if visitor and visitor.since > oldest else None


async def start(visit: Visit, wanted: str) -> web.Response:
    """Each attempt has a cookie of its own, which only this browser holds. `wanted` is a path under /me."""
    state, oidc = secrets.token_hex(16) if visit.config.console.oidc else "link", visit.config.console.oidc
    nonce, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
    if oidc:
        response = redirect(await _sign_in(visit, oidc).authorization_url(state, nonce, verifier))
    else:
        response = visit.page("sign_in", 401, development=visit.config.development_tokens)
    attempt = orjson.dumps([visit.shared.clock.time() + ATTEMPT_SECONDS, nonce, verifier, wanted])
    visit.set_cookie(
        response, state, visit.in_force.snapshot.sealer.seal(attempt, "sign-in", state), ATTEMPT_SECONDS
    )
    return response


async def finish(visit: Visit) -> web.Response:
    query, oidc = visit.request.query, visit.config.console.oidc
    if not (oidc and (attempt := _attempt(visit, state := query.get("state", "")))):
        raise Problem(403, "This sign-in has expired", "It took too long, or began in another browser.")
    if "code" not in query or query.get("iss", oidc.issuer) != oidc.issuer:
        raise Problem(403, "The identity provider refused", query.get("error", "It sent no code of its own."))
    nonce, verifier, wanted = attempt
    claims = await _sign_in(visit, oidc).claims(query["code"], nonce, verifier)
    return await _begin(visit, _visitor(visit, oidc, claims), state, wanted)


async def new_link(config: Config, shared: Shared, person: str, groups: list[str]) -> str:
    """A link that signs in, once, as the person of a development token."""
    code, csrf = secrets.token_urlsafe(), secrets.token_urlsafe()
    visitor = Visitor(development.ISSUER, person, person, frozenset(groups), csrf, shared.clock.time())
    await shared.put(f"code/{digest(code)}", visitor, ATTEMPT_SECONDS)
    return f"{config.base_url}/me/sign-in/link?code={code}"


async def follow_link(visit: Visit) -> web.Response:
    key = f"code/{digest(visit.request.query.get('code'))}"
    if not (visit.config.development_tokens and (visitor := await visit.shared.take(key, Visitor))):
        raise Problem(403, "This link no longer works", "A link signs in once, within ten minutes.")
    return await _begin(visit, visitor, "link", (_attempt(visit, "link") or [""])[-1])


async def sign_out(visit: Visit) -> web.Response:
    visit.visitor = None
    await visit.shared.take(visit.session_key(visit.cookie("session")), Visitor)
    return visit.say("You are signed out", "You may still be signed in at your identity provider.")


def _sign_in(visit: Visit, oidc: Oidc) -> SignIn:
    return SignIn(oidc, f"{visit.home}/sign-in/callback")


def _attempt(visit: Visit, state: str) -> list[str] | None:
    opened = visit.cookie(state) and visit.in_force.snapshot.sealer.open(
        visit.cookie(state), "sign-in", state
    )
    expires, *attempt = orjson.loads(opened or b"[0]")
    return list(attempt) if visit.shared.clock.time() < expires else None


def _visitor(visit: Visit, oidc: Oidc, claims: dict[str, Any]) -> Visitor:
    """Reads the ID token as the same issuer's access tokens are read, so that the two ids are equal."""
    alike = (issuer for issuer in visit.config.issuers if oidc.issuer in names_of(issuer))
    issuer = next(alike, None) or Issuer(issuer=oidc.issuer, preset=oidc.preset)
    paths = Claims(**issuer.claims.model_dump() | oidc.claims.model_dump(exclude_none=True))
    # What Okta calls `uid` in an access token is `sub` in an ID token.
    if not (person := person_in({"uid": claims["sub"], **claims}, issuer.preset, paths)):
        raise Problem(403, "The ID token names no person", "Check `claims.person` under console.oidc.")
    held, now = resolve(claims, issuer.issuer, issuer.preset, paths), visit.shared.clock.time()
    email = str(claims.get("email", "")).casefold() if claims.get("email_verified") is True else ""
    return Visitor(
        issuer.issuer, person, held.name or person, held.groups, secrets.token_urlsafe(), now, email
    )


async def _begin(visit: Visit, visitor: Visitor, state: str, wanted: str) -> web.Response:
    name, seconds = secrets.token_urlsafe(), visit.config.console.session_hours * 3600
    await visit.shared.put(visit.session_key(name), visitor, seconds)
    response = redirect(visit.home + wanted)
    visit.set_cookie(response, "session", name, seconds)
    visit.set_cookie(response, state, "", 0)
    return response
