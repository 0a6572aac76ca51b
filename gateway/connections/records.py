"""What is kept about people's connections. Each change is recorded before it is made."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from msgspec import Struct, structs

from gateway.audit.recorder import Recorder
from gateway.identity.fetch import FetchError
from gateway.identity.principal import Principal
from gateway.links import Link
from gateway.shared import Shared, digest, key_of
from schemas.config import Config
from schemas.config.identity import ConnectCredential
from schemas.config.routes import Route

LINK_SECONDS: Final = 900
MAX_SCOPES: Final = 100


class Provider(Struct, frozen=True):
    """A server's authorization server, and the client that Customs is there."""

    issuer: str
    resource: str
    trusted: str  # the one origin at which its endpoints need not be public
    authorization_endpoint: str
    token_endpoint: str
    registration_endpoint: str = ""
    revocation_endpoint: str = ""
    names_itself: bool = False  # it puts `iss` in its authorization responses
    auth_method: str = "none"
    client_id: str = ""  # empty until it is registered
    client_secret: str = ""  # only of a registration; a configured one stays in the configuration


class Tokens(Struct, frozen=True):
    access: str
    refresh: str = ""
    renew_at: float | None = None
    expires: float | None = None
    earlier: str = ""  # the access token before it, which a server with sessions may remember


class Connection(Struct, frozen=True):
    issuer: str
    person: str
    name: str
    route: str
    binding: str
    tokens: Tokens
    provider: Provider | None  # None for a pasted key
    scopes: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()  # those that the person has let use it
    time: float = 0
    refreshing_until: float = 0  # the lease of the process that is refreshing it

    @property
    def key(self) -> str:
        return connection_key(self.issuer, self.person, self.route)


class Invitation(Struct, frozen=True):
    """What a link stands for: one agent's wish to use one person's account at one server."""

    id: str
    issuer: str
    person: str
    name: str
    agent: str
    route: str
    binding: str
    scopes: tuple[str, ...]  # that the server has asked for
    expires: float

    @property
    def key(self) -> str:
        return key_of("link", self.person, self.issuer, self.agent, self.route)


def connection_key(issuer: str, person: str, route: str) -> str:
    return key_of("connection", person, issuer, route)


def settings_of(route: Route | None) -> ConnectCredential | None:
    return route.credential if route and isinstance(route.credential, ConnectCredential) else None


def binding_of(route: Route | None) -> str:
    """Stands for where a route sends tokens. A connection made under another binding is never used."""
    if not (route and (settings := settings_of(route))):
        return ""
    return digest(route.server, settings.issuer, settings.client_id)


class Connections:
    def __init__(self, config: Config, shared: Shared, recorder: Recorder) -> None:
        self.config, self.shared, self._recorder = config, shared, recorder

    def is_current(self, record: Connection | Invitation) -> bool:
        return record.binding == binding_of(self.config.routes.get(record.route))

    async def all(self, person: str | None = None) -> list[Connection]:
        prefix = "connection/" if person is None else key_of("connection", person)
        found = (await self.shared.scan(prefix, Connection)).values()
        return sorted(found, key=lambda each: (each.route, each.person))

    async def invite(self, principal: Principal, route: str, why: str, scopes: Iterable[str] = ()) -> Link:
        """The link at which the person connects. It stays the same until it is used, or has half expired."""
        now, asked, binding = self.shared.clock.time(), {*scopes}, binding_of(self.config.routes.get(route))
        who = (principal.issuer, principal.person, principal.name, principal.agent)
        new = Invitation(secrets.token_hex(16), *who, route, binding, _bounded(asked), now + LINK_SECONDS)

        def renewed(old: Invitation | None) -> Invitation:
            if not old or old.binding != binding or old.expires <= now:
                return new
            expires = new.expires if old.expires < now + LINK_SECONDS / 2 else old.expires
            return structs.replace(old, scopes=_bounded({*old.scopes, *asked}), expires=expires)

        invitation = (await self.shared.update(new.key, Invitation, renewed, LINK_SECONDS))[1] or new

        async def waits() -> bool:
            current = await self.shared.get(new.key, Invitation)
            return current is not None and current.id == invitation.id

        url, ask = f"{self.config.base_url}/me/connect/{invitation.id}", f"connect your account at {route}"
        return Link("connection.required", why, url=url, invitation=ask, waits=waits)

    async def invitation(self, person: str, link_id: str) -> Invitation | None:
        found = (await self.shared.scan(key_of("link", person), Invitation)).values()
        live = (each for each in found if each.expires > self.shared.clock.time() and self.is_current(each))
        return next((each for each in live if each.id == link_id), None)

    async def connect(self, new: Connection) -> None:
        """Stores new tokens. The agents that the person had let use the connection keep it."""

        def replaced(old: Connection | None) -> Connection:
            kept = old.agents if old and old.binding == new.binding else ()
            return structs.replace(new, agents=_merged(kept, new.agents), time=self.shared.clock.time())

        await self._record("connect", new, new.person, agent=" ".join(new.agents))
        await self.shared.update(new.key, Connection, replaced, notify=True)

    async def admit(self, connection: Connection, agent: str) -> None:
        """Lets one more agent use a connection."""

        def widened(old: Connection | None) -> Connection | None:
            return old and structs.replace(old, agents=_merged(old.agents, [agent]))

        await self._record("connect", connection, connection.person, agent=agent)
        await self.shared.update(connection.key, Connection, widened)

    async def lose(self, connection: Connection, reason: str) -> None:
        """Forgets tokens that no longer work, unless newer ones have replaced them."""

        def dropped(old: Connection | None) -> Connection | None:
            return None if old and old.tokens == connection.tokens else old

        await self._record("disconnect", connection, "", reason=reason)
        await self.shared.update(connection.key, Connection, dropped, notify=True)

    async def revoke(self, connection: Connection, by: str, reason: str = "") -> None:
        """Forgets a connection on every replica, and asks its provider to revoke it."""
        await self._record("disconnect", connection, by, reason=reason)
        taken = await self.shared.take(connection.key, Connection, notify=True)
        if taken and taken.provider and taken.provider.revocation_endpoint:
            from gateway.connections.oauth import OAuth

            route = self.config.routes.get(taken.route) if self.is_current(taken) else None
            with suppress(FetchError):  # the tokens are gone from here, whatever it says
                await OAuth(route).revoke(taken.provider, taken.tokens)

    async def _record(self, action: str, connection: Connection, by: str, **fields: str) -> None:
        detail = {"person": connection.person, "issuer": connection.issuer, "scopes": connection.scopes}
        about = {"rule": f"action.{action}", "person": by, "route": connection.route, "detail": detail}
        await self._recorder.event("action", about | fields)


def _bounded(scopes: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(scopes)[:MAX_SCOPES])


def _merged(first: Iterable[str], second: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({*first, *second}))
