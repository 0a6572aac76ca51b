"""Gives a call its person's own token, refreshed once however many calls and replicas race for it."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Final

from cachetools import LRUCache
from msgspec import structs

from gateway.connections.discovery import challenge_of, scopes_in
from gateway.connections.records import Connection, Connections, binding_of, connection_key, settings_of
from gateway.identity.fetch import TIMEOUT_SECONDS, FetchError
from gateway.identity.principal import Principal
from gateway.identity.secret import Secret
from gateway.identity.verifier import Token
from gateway.refusal import Refusal, upstream_fault
from gateway.upstream.credentials import MAX_CACHED_CREDENTIALS, Issued
from infra.state import StateUnavailable
from infra.tasks import once
from schemas.config.routes import Route

LEASE_SECONDS: Final = TIMEOUT_SECONDS + 2  # for one refresh; after a crash, another process takes over
POLL_SECONDS: Final = 0.05
SAVE_TRIES: Final = 60  # a second apart: a rotated refresh token exists nowhere else

_GRANT_IS_GONE: Final = ("invalid_grant", "invalid_token", "bad_refresh_token", "invalid_refresh_token")


class PersonalCredentials:
    """Stands in for `Credentials` on a route whose people each connect their own account."""

    def __init__(self, name: str, route: Route, connections: Callable[[], Connections]) -> None:
        self._name, self._route, self._connections = name, route, connections
        self._binding = binding_of(route)
        self._issued: LRUCache[str, tuple[Connection, Issued]] = LRUCache(MAX_CACHED_CREDENTIALS)
        self._refreshing: dict[object, asyncio.Task[Connection | None]] = {}

    async def issue(self, caller: Token | None) -> Issued:
        """Raises a `Link` if the person has yet to connect, or to let this agent use the connection."""
        assert caller
        principal, shared = caller.principal, self._connections().shared
        if principal.kind != "person":
            raise Refusal("connection.machine", "this server needs a person's own account", status=403)
        key = connection_key(principal.issuer, principal.person, self._name)
        connection: Connection | None = shared.cached(key)
        if not (connection and self._serves(connection, principal) and not self._is_due(connection)):
            connection = await shared.load(key, Connection)
            if connection and self._serves(connection, principal) and self._is_due(connection):
                connection = await self._refreshed(connection)
        return await self._issued_for(connection, principal)

    async def renew(self, rejected: Issued, status: int, challenge: str, again: bool) -> Issued | None:
        """What to try instead of a rejected credential. Raises a `Link` if only the person can help."""
        assert isinstance(rejected.holder, tuple)
        (principal, connection), asked = rejected.holder, challenge_of(challenge)
        if status == 403:
            if asked.get("error") != "insufficient_scope" or not connection.provider:
                return None
            raise await self._link(
                principal, "needs more of the person's account", scopes_in(asked.get("scope"))
            )
        if not again and (renewed := await self._refreshed(connection, rejected=True)):
            return await self._issued_for(renewed, principal)
        if again:
            await self._connections().lose(connection, "the server rejected a new token")
        raise await self._link(principal, "no longer accepts the person's connection")

    async def _link(self, principal: Principal, why: str, scopes: Iterable[str] = ()) -> Refusal:
        link = await self._connections().invite(
            principal, self._name, f"the server {self._name} {why}", scopes
        )
        return replace(link, outcome="error")

    def _serves(self, connection: Connection, principal: Principal) -> bool:
        return connection.binding == self._binding and principal.agent in connection.agents

    def _is_due(self, connection: Connection) -> bool:
        tokens = connection.tokens
        due = tokens.renew_at if tokens.refresh else tokens.expires
        return due is not None and self._connections().shared.clock.time() >= due

    async def _issued_for(self, connection: Connection | None, principal: Principal) -> Issued:
        if not (connection and self._serves(connection, principal)):
            raise await self._link(
                principal, "needs the person's own account, and their consent for this agent"
            )
        known = self._issued.get(principal.owner)
        if not known or known[0] is not connection:
            tokens, settings = connection.tokens, settings_of(self._route)
            assert settings
            header = settings.key_header or "Authorization"
            value = f"Bearer {tokens.access}" if header.lower() == "authorization" else tokens.access
            secret, env = Secret(tokens.access, tokens.refresh, tokens.earlier), settings.key_env
            issued = Issued(header, value, secret, math.inf, env={env: tokens.access} if env else {})
            issued = issued._replace(stands=partial(self._stands, connection))
            known = self._issued[principal.owner] = connection, issued
        return known[1]._replace(holder=(principal, connection))

    async def _stands(self, given: Connection) -> bool:
        """False once the connection is revoked, or another key has replaced a pasted one."""
        shared = self._connections().shared
        current = shared.cached(given.key) or await shared.load(given.key, Connection)
        return current is not None and (current.provider is not None or current.tokens == given.tokens)

    async def _refreshed(self, stale: Connection, rejected: bool = False) -> Connection | None:
        """The connection with newer tokens, or None if it has ended."""
        try:
            return await once(
                self._refreshing, (stale.key, stale.tokens.access), partial(self._refresh, stale)
            )
        except FetchError as error:
            if not rejected and self._connections().shared.clock.time() < (stale.tokens.expires or 0):
                return stale
            reason = f"the person's token for {self._name} cannot be refreshed now, and is kept: {error}"
            raise upstream_fault("not_forwarded", reason, rule="upstream.credential") from None

    async def _refresh(self, stale: Connection) -> Connection | None:
        shared = self._connections().shared

        def leased(old: Connection | None) -> Connection | None:
            if old and old.tokens == stale.tokens and old.refreshing_until < shared.clock.time():
                return structs.replace(old, refreshing_until=shared.clock.time() + LEASE_SECONDS)
            return old

        try:
            async with asyncio.timeout(2 * LEASE_SECONDS):
                while True:
                    before, connection = await shared.update(stale.key, Connection, leased)
                    if not connection or connection.tokens != stale.tokens:
                        return await shared.load(stale.key, Connection)
                    if before != connection:
                        break
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise FetchError("its provider does not answer") from None
        await self._exchange(connection)
        return await shared.load(stale.key, Connection)

    async def _exchange(self, connection: Connection) -> None:
        """Spends the refresh token, under the lease."""
        from gateway.connections.oauth import OAuth

        connections, provider, tokens = self._connections(), connection.provider, connection.tokens
        if not (provider and tokens.refresh):
            return await connections.lose(connection, "its token has expired, or was rejected")
        failure = None
        try:
            tokens = await OAuth(self._route).refresh(provider, tokens, connections.shared.clock.time())
        except FetchError as error:
            code, settings = error.code, settings_of(self._route)
            # A configured client that is refused is the operator's to mend, and costs nobody their tokens.
            if forgotten := code == "invalid_client" and not (settings and settings.client_id):
                await OAuth.unregister(provider, connections.shared)
            if forgotten or code in _GRANT_IS_GONE:
                return await connections.lose(connection, f"the provider answered {code}")
            failure = FetchError(error.explained)

        def released(old: Connection | None) -> Connection | None:
            ours = old and old.tokens == connection.tokens
            return structs.replace(old, tokens=tokens, refreshing_until=0) if old and ours else old

        for _ in range(SAVE_TRIES):
            with suppress(StateUnavailable):
                await connections.shared.update(connection.key, Connection, released)
                break
            await asyncio.sleep(1)
        if failure:
            raise failure
        return None
