"""The pages on which a person connects an account: their consent first, and only then the provider."""

import re
import secrets
from typing import Final

from aiohttp import web
from msgspec import Struct, structs

from gateway.connections.discovery import NoOAuth, client_document_url, discover
from gateway.connections.oauth import OAuth, client_metadata
from gateway.connections.records import (
    LINK_SECONDS,
    Connection,
    Invitation,
    Provider,
    Tokens,
    binding_of,
    connection_key,
    settings_of,
)
from gateway.identity.fetch import FetchError, blaming
from gateway.identity.secret import MIN_SECRET_BYTES
from gateway.identity.signin import to_provider
from gateway.pages.visit import Visit, equal
from gateway.shared import key_of
from infra.http import Problem, redirect

_PROVIDER: Final = "The server's provider"
_KEY: Final = re.compile(rf"[\x21-\x7e]{{{MIN_SECRET_BYTES},8192}}")


class Consent(Struct, frozen=True):
    """What one browser was shown and, once the person agrees, the secrets of their visit to the provider."""

    invitation: Invitation
    scopes: tuple[str, ...]
    provider: Provider | None = None  # None if they paste a key, or are connected already
    is_connected: bool = False
    state: str = ""
    verifier: str = ""


def client_document(visit: Visit, route: str) -> web.Response:
    """Describes Customs to an authorization server that takes a URL as a client id."""
    if not settings_of(visit.config.routes.get(route)):
        raise Problem(404, "There is no such page")
    own = {"client_id": client_document_url(visit.config, route)}
    return web.json_response(client_metadata(_redirect_uri(visit, route)) | own)


async def ask(visit: Visit, link_id: str) -> web.Response:
    invitation = await _invitation(visit, link_id)
    route, connection = visit.config.routes[invitation.route], await _connection(visit, invitation)
    held, settings = connection.scopes if connection else (), settings_of(route)
    consent = Consent(invitation, ())
    if connection and invitation.agent not in connection.agents and {*invitation.scopes} <= {*held}:
        consent = Consent(invitation, held, is_connected=True)
    elif settings and not settings.takes_key:
        with blaming(_PROVIDER):
            try:
                provider, scopes = await discover(visit.config, invitation.route)
                consent = Consent(
                    invitation, tuple(dict.fromkeys([*scopes, *held, *invitation.scopes])), provider
                )
            except NoOAuth:
                if settings.client_id:
                    raise
    await visit.shared.put(_consent_key(visit, invitation.route), consent, LINK_SECONDS)
    others = [agent for agent in connection.agents if agent != invitation.agent] if connection else []
    return visit.page("consent", consent=consent, server=route.address, others=others)


async def agree(visit: Visit, link_id: str) -> web.Response:
    invitation = await _invitation(visit, link_id)
    key, connections = _consent_key(visit, invitation.route), visit.in_force.connections
    consent = await visit.shared.get(key, Consent)
    if visit.form.get("decision") == "decline":
        return visit.say("Nothing was connected", "You can close this page.")
    if not consent or consent.invitation.id != invitation.id:
        raise Problem(409, "This page is out of date", "Open the link again.")
    if consent.provider:
        oauth, back = OAuth(visit.config.routes[invitation.route]), _redirect_uri(visit, invitation.route)
        with blaming(_PROVIDER):
            provider = await oauth.registered(consent.provider, back, consent.scopes, visit.shared)
        state, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
        first = structs.replace(consent, provider=provider, state=state, verifier=verifier)
        # After a double click, the browser may follow either answer, so both must be the same.
        _, begun = await visit.shared.update(
            key, Consent, lambda old: old if old and old.state else first, LINK_SECONDS
        )
        assert begun and begun.provider
        asked = (begun.provider.client_id, back, begun.scopes, begun.state, begun.verifier)
        return to_provider(begun.provider.authorization_endpoint, *asked, resource=begun.provider.resource)
    if not consent.is_connected:
        await connections.connect(_connected(invitation, _pasted(visit), None, ()))
    elif connection := await _connection(visit, invitation):
        await connections.admit(connection, invitation.agent)
    else:
        raise Problem(409, "This connection has ended", "Open the link again.")
    return await _done(visit, invitation)


async def come_back(visit: Visit, route: str) -> web.Response:
    """The redirect URI. Each route has its own, so one provider's code cannot be sent to another."""
    query = visit.request.query

    def spent(old: Consent | None) -> Consent | None:
        return None if old and equal(query.get("state", ""), old.state) else old

    consent, left = await visit.shared.update(_consent_key(visit, route), Consent, spent)
    if left or not consent or not (provider := consent.provider):
        raise Problem(
            403, "This attempt to connect is over", "It was used, took too long, or began elsewhere."
        )
    invitation = await _invitation(visit, consent.invitation.id)
    if query.get("iss", None if provider.names_itself else provider.issuer) != provider.issuer:  # RFC 9207
        raise Problem(403, "The answer is not from the server's provider", "Nothing was connected.")
    if "code" not in query:
        raise Problem(
            403, "The provider refused", f"{query.get('error', 'It sent no code')}. Nothing was connected."
        )
    oauth, back = OAuth(visit.config.routes[route]), _redirect_uri(visit, route)
    now = visit.shared.clock.time()
    with blaming(_PROVIDER):
        try:
            tokens, granted = await oauth.redeem(provider, back, query["code"], consent.verifier, now)
        except FetchError as error:
            if error.code == "invalid_client":
                await oauth.unregister(provider, visit.shared)
            raise
    scopes = tuple(granted) or consent.scopes
    await visit.in_force.connections.connect(_connected(invitation, tokens, provider, scopes))
    return await _done(visit, invitation)


async def paste_key(visit: Visit) -> web.Response:
    """Stores a key from the person's own page. Each agent still asks for consent before it may use it."""
    who, name = visit.who, visit.form.get("route", "")
    settings = settings_of(route := visit.config.routes.get(name))
    if not (settings and settings.takes_key):
        raise Problem(404, "This server takes no key")
    connection = Connection(who.issuer, who.person, who.name, name, binding_of(route), _pasted(visit), None)
    await visit.in_force.connections.connect(connection)
    return redirect(visit.home)


async def disconnect(visit: Visit) -> web.Response:
    for connection in await own_connections(visit):
        if connection.route == visit.form.get("route"):
            await visit.in_force.connections.revoke(connection, visit.who.person)
    return redirect(visit.home)


async def own_connections(visit: Visit) -> list[Connection]:
    found = await visit.in_force.connections.all(visit.who.person)
    return [each for each in found if visit.who.is_(each.issuer, each.person)]


async def _invitation(visit: Visit, link_id: str) -> Invitation:
    invitation = await visit.in_force.connections.invitation(visit.who.person, link_id)
    if not (invitation and visit.who.is_(invitation.issuer, invitation.person)):
        detail = "It was made for someone else, has been used, or has expired. Your agent can get a new one."
        raise Problem(403, "This link does not work for you", detail)
    return invitation


async def _connection(visit: Visit, invitation: Invitation) -> Connection | None:
    key = connection_key(invitation.issuer, invitation.person, invitation.route)
    connection = await visit.shared.get(key, Connection)
    return connection if connection and connection.binding == invitation.binding else None


def _connected(
    to: Invitation, tokens: Tokens, provider: Provider | None, scopes: tuple[str, ...]
) -> Connection:
    return Connection(
        to.issuer, to.person, to.name, to.route, to.binding, tokens, provider, scopes, (to.agent,)
    )


async def _done(visit: Visit, invitation: Invitation) -> web.Response:
    await visit.shared.take(invitation.key, Invitation)
    detail = f"{invitation.agent} can now use your account at {invitation.route}. You can close this page."
    return visit.say("Connected", detail)


def _pasted(visit: Visit) -> Tokens:
    if not _KEY.fullmatch(key := visit.form.get("key", "").strip().removeprefix("Bearer ")):
        raise Problem(
            400, "That is not a key", f"A key has {MIN_SECRET_BYTES} characters or more, and no spaces."
        )
    return Tokens(key)


def _consent_key(visit: Visit, route: str) -> str:
    """It holds the session's secret, which binds the provider's `state` to this browser."""
    return key_of("consent", visit.who.person, visit.who.csrf, route)


def _redirect_uri(visit: Visit, route: str) -> str:
    return f"{visit.home}/callback/{route}"
