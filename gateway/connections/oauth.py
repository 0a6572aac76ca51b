"""Customs as a server's OAuth client. Authlib writes the requests, and the guarded fetch sends them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final
from urllib.parse import urlencode

import orjson
from authlib.oauth2 import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_token_request
from authlib.oauth2.rfc7009 import prepare_revoke_token_request
from msgspec import structs

from gateway.connections.discovery import scopes_in
from gateway.connections.records import Provider, Tokens, binding_of, settings_of
from gateway.identity.fetch import FetchError, access_token_in, fetch_json
from gateway.protocol.messages import JSON
from gateway.shared import Shared, digest
from schemas.config.routes import Route

REGISTRATION_SECONDS: Final = 30 * 86400
# A token is renewed when this part of its life is left, but no earlier than this many seconds before its end.
RENEW_PART, RENEW_SECONDS = 0.2, 60

_AUTH_METHODS: Final = ("none", "client_secret_basic", "client_secret_post")
_FORM: Final = "application/x-www-form-urlencoded"


def client_metadata(redirect_uri: str) -> dict[str, Any]:
    """RFC 7591, section 2."""
    return {
        "client_name": "Customs",
        "application_type": "web" if redirect_uri.startswith("https:") else "native",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    }


class OAuth:
    """Every method that waits raises FetchError."""

    def __init__(self, route: Route | None) -> None:
        self._route, self._settings = route, settings_of(route)
        self._tls = route.tls if route else None

    async def registered(
        self, provider: Provider, redirect_uri: str, scopes: Sequence[str], shared: Shared
    ) -> Provider:
        """The provider with a client id, which is registered there once if there is no other."""
        if self._settings and self._settings.client_id and not self._settings.issuer:
            key = f"provider/{binding_of(self._route)}"
            first = (await shared.update(key, str, lambda known: known or provider.issuer))[1]
            if first != provider.issuer:
                raise FetchError(
                    f"the server now names {provider.issuer}, but the route's client belongs to {first}. "
                    "If that is right, an operator sets `issuer` in its credential"
                )
        if provider.client_id:
            return provider
        # Some providers let a client ask only for the scopes that it registered with.
        metadata = client_metadata(redirect_uri) | ({"scope": " ".join(sorted(scopes))} if scopes else {})
        known = await shared.get(_registrations(provider) + digest(metadata), tuple[str, str, str])
        method, client_id, secret = known or await self._register(provider, metadata, shared)
        return structs.replace(provider, auth_method=method, client_id=client_id, client_secret=secret)

    async def _register(
        self, provider: Provider, metadata: dict[str, Any], shared: Shared
    ) -> tuple[str, str, str]:
        if not provider.registration_endpoint:
            raise FetchError(
                f"{provider.issuer} registers no clients. An operator registers one there with the redirect "
                f"URI {metadata['redirect_uris'][0]}, and gives the route's credential its `client_id`"
            )
        body = orjson.dumps(metadata | {"token_endpoint_auth_method": provider.auth_method}).decode()
        answer = await self._post(provider, provider.registration_endpoint, body, {"Content-Type": JSON})
        if not isinstance(client_id := answer.get("client_id"), str):
            raise FetchError(f"{provider.issuer} gave no client id")
        secret, method = str(answer.get("client_secret") or ""), answer.get("token_endpoint_auth_method")
        method = method if method in _AUTH_METHODS else provider.auth_method
        client, seconds = (method if secret else "none", client_id, secret), float(REGISTRATION_SECONDS)
        if isinstance(ends := answer.get("client_secret_expires_at"), int) and ends:
            seconds = min(seconds, (ends - shared.clock.time()) / 2)
        await shared.put(_registrations(provider) + digest(metadata), client, seconds)
        return client

    @staticmethod
    async def unregister(provider: Provider, shared: Shared) -> None:
        """Has the next connection register anew, because the provider has forgotten the client."""
        await shared.state.clear(_registrations(provider))

    async def redeem(
        self, provider: Provider, redirect_uri: str, code: str, verifier: str, now: float
    ) -> tuple[Tokens, list[str]]:
        """The tokens, and their scopes if the provider names them."""
        grant = {"code": code, "code_verifier": verifier, "resource": provider.resource}
        body = prepare_token_request("authorization_code", "", redirect_uri, **grant)
        answer = await self._as_client(provider, provider.token_endpoint, body)
        return _tokens(answer, now, Tokens("")), scopes_in(answer.get("scope"))

    async def refresh(self, provider: Provider, old: Tokens, now: float) -> Tokens:
        body = prepare_token_request("refresh_token", refresh_token=old.refresh, resource=provider.resource)
        return _tokens(await self._as_client(provider, provider.token_endpoint, body), now, old)

    async def revoke(self, provider: Provider, tokens: Tokens) -> None:
        hint = "refresh_token" if tokens.refresh else "access_token"
        body, _ = prepare_revoke_token_request(tokens.refresh or tokens.access, hint)
        await self._as_client(provider, provider.revocation_endpoint, body)

    async def _as_client(self, provider: Provider, url: str, body: str) -> dict[str, Any]:
        configured = self._settings and self._settings.client_secret
        secret = configured.get_secret_value() if configured else provider.client_secret
        auth = ClientAuth(provider.client_id, secret, provider.auth_method)
        if provider.auth_method == "client_secret_basic":  # MCP's own SDKs look for the id in the body too
            body += "&" + urlencode({"client_id": provider.client_id})
        _, headers, body = auth.prepare("POST", url, {"Content-Type": _FORM}, body)
        return await self._post(provider, url, body, dict(headers))

    async def _post(self, provider: Provider, url: str, body: str, headers: dict[str, str]) -> dict[str, Any]:
        return await fetch_json(url, self._tls, learnt_from=provider.trusted, body=body, headers=headers)


def _registrations(provider: Provider) -> str:
    return f"registration/{digest(provider.issuer, provider.resource)}/"


def _tokens(answer: dict[str, Any], now: float, old: Tokens) -> Tokens:
    refresh = answer.get("refresh_token")
    refresh = refresh if refresh and isinstance(refresh, str) else old.refresh
    tokens = Tokens(access_token_in(answer), refresh, earlier=old.access)
    with suppress(ValueError, OverflowError):
        if (life := int(float(str(answer.get("expires_in"))))) > 0:
            renew_at = now + life - min(life * RENEW_PART, RENEW_SECONDS)
            return structs.replace(tokens, renew_at=renew_at, expires=now + life)
    return tokens
