"""Signs a person in at the company's issuer, by the code flow with PKCE: OpenID Connect Core, 3.1."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import jwt
from aiohttp import web
from authlib.oauth2 import OAuth2Client
from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError

from gateway.identity.cookies import Cookies
from gateway.identity.fetch import FetchError, blaming, fetch_json
from gateway.identity.issuers import discover, offers_pkce, signing_keys
from infra.http import Problem, redirect
from schemas.config.base import require_https
from schemas.config.console import Oidc
from schemas.config.identity import Issuer, OAuthClient

LEEWAY_SECONDS: Final = 60
ATTEMPT_SECONDS: Final = 600
MAX_ATTEMPTS: Final = 5  # in one browser at a time

_ISSUER: Final = "The identity provider"


def to_provider(
    endpoint: str, client_id: str, back: str, scopes: Iterable[str], state: str, verifier: str, **more: str
) -> web.Response:
    """Sends the browser to an authorization endpoint, for a code that only the `verifier` redeems."""
    client = OAuth2Client(
        None, client_id, scope=list(scopes), redirect_uri=back, code_challenge_method="S256"
    )
    return redirect(client.create_authorization_url(endpoint, state, verifier, **more)[0])


class SignIn:
    """The issuer that people sign in with. Sign-ins are rare, so each fetches its metadata and keys."""

    def __init__(self, settings: Oidc, site: str, cookies: Cookies) -> None:
        self._settings, self._cookies, self._redirect_uri = settings, cookies, f"{site}/sign-in/callback"

    async def start(self, request: web.BaseRequest, wanted: str) -> web.Response:
        """Each attempt has a cookie of its own, named by its state, so that two tabs can sign in at once."""
        state, nonce, verifier = secrets.token_hex(16), secrets.token_urlsafe(48), secrets.token_urlsafe(48)
        with blaming(_ISSUER):
            endpoint = require_https((await self._metadata())["authorization_endpoint"])
        client = (
            self._settings.client_id,
            self._redirect_uri,
            dict.fromkeys(["openid", *self._settings.scopes]),
        )
        response = to_provider(endpoint, *client, state, verifier, nonce=nonce)
        for abandoned in self._cookies.purposes(request, "attempt-")[: 1 - MAX_ATTEMPTS]:
            self._cookies.forget(response, abandoned)
        attempt = {"nonce": nonce, "verifier": verifier, "next": wanted}
        self._cookies.keep(response, f"attempt-{state}", attempt, ATTEMPT_SECONDS)
        return response

    async def finish(self, request: web.BaseRequest) -> tuple[dict[str, Any], web.Response]:
        """The claims of whoever has come back from the issuer, and the way to the page that they wanted."""
        query, issuer = request.query, self._settings.issuer
        if not (
            attempt := self._cookies.kept(request, name := f"attempt-{query.get('state')}", ATTEMPT_SECONDS)
        ):
            raise Problem(403, "This sign-in has expired", "It took too long, or began in another browser.")
        if "code" not in query or query.get("iss", issuer) != issuer:  # RFC 9207
            raise Problem(
                403, "The identity provider refused", query.get("error", "It sent no code of its own.")
            )
        claims = await self._claims(query["code"], attempt["nonce"], attempt["verifier"])
        self._cookies.forget(response := redirect(attempt["next"]), name)
        return claims, response

    async def _claims(self, code: str, nonce: str, verifier: str) -> dict[str, Any]:
        """Redeems the code, and gives the claims of the verified ID token."""
        settings, secret = self._settings, self._settings.client_secret
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        form |= {"client_id": settings.client_id, "redirect_uri": self._redirect_uri}
        client = OAuthClient(client_id=settings.client_id, client_secret=secret) if secret else None
        fetch = partial(fetch_json, tls=settings.tls, learnt_from=settings.issuer)
        with blaming(_ISSUER):
            metadata = await self._metadata()
            tokens = await fetch(metadata["token_endpoint"], form=form, client=client)
            keys = signing_keys(await fetch(metadata["jwks_uri"]))
        try:
            claims = self._verified(str(tokens.get("id_token")), keys)
            bound = CodeIDToken(claims, {}, params={"nonce": nonce, "client_id": settings.client_id})
            bound.validate_nonce()
            bound.validate_azp()
        except (jwt.PyJWTError, JoseError) as error:
            cause = f"It is for another sign-in ({error})" if isinstance(error, JoseError) else error
            raise Problem(403, "The issuer's ID token was refused", f"{cause}.") from None
        return claims

    async def _metadata(self) -> dict[str, Any]:
        metadata = await discover(Issuer(issuer=self._settings.issuer, tls=self._settings.tls))
        if not offers_pkce(metadata, self._settings.preset):
            raise FetchError("its metadata does not list S256 in code_challenge_methods_supported")
        for name in ("authorization_endpoint", "token_endpoint", "jwks_uri"):
            if not isinstance(metadata.get(name), str):
                raise FetchError(f"its metadata has no {name}")
        return metadata

    def _verified(self, token: str, keys: list[jwt.PyJWK]) -> dict[str, Any]:
        """The ID token's claims, once its signature, issuer, audience and times have been checked."""
        ours: Any = {"audience": self._settings.client_id, "issuer": self._settings.issuer}
        required: Any = {"require": ["iss", "sub", "aud", "exp", "iat", "nonce"]}
        for key in keys:
            with suppress(jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                return jwt.decode(token, key, [key.algorithm_name], required, leeway=LEEWAY_SECONDS, **ours)
        raise jwt.InvalidTokenError("None of the issuer's keys signed it")
