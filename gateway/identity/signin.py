"""Signs a person in at the company's issuer, by the code flow with PKCE: OpenID Connect Core, 3.1."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Final

import jwt
from authlib.oauth2 import OAuth2Client
from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError

from gateway.identity.fetch import FetchError, fetch_json
from gateway.identity.issuers import discover, offers_pkce, signing_keys
from infra.http import Problem
from schemas.config.base import require_https
from schemas.config.console import Oidc
from schemas.config.identity import Issuer, OAuthClient

LEEWAY_SECONDS: Final = 60


class SignIn:
    """The issuer that people sign in with. Sign-ins are rare, so each fetches its metadata and keys."""

    def __init__(self, settings: Oidc, redirect_uri: str) -> None:
        self._settings, self._redirect_uri = settings, redirect_uri

    async def authorization_url(self, state: str, nonce: str, verifier: str) -> str:
        with self._blaming_the_issuer():
            endpoint = require_https((await self._metadata())["authorization_endpoint"])
        scopes = list(dict.fromkeys(["openid", *self._settings.scopes]))
        client = OAuth2Client(None, self._settings.client_id, scope=scopes, code_challenge_method="S256")
        client.redirect_uri = self._redirect_uri
        return client.create_authorization_url(endpoint, state, verifier, nonce=nonce)[0]

    async def claims(self, code: str, nonce: str, verifier: str) -> dict[str, Any]:
        """Redeems the code, and gives the claims of the verified ID token."""
        settings, secret = self._settings, self._settings.client_secret
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        form |= {"client_id": settings.client_id, "redirect_uri": self._redirect_uri}
        client = OAuthClient(client_id=settings.client_id, client_secret=secret) if secret else None
        fetch = partial(fetch_json, tls=settings.tls, learnt_from=settings.issuer)
        with self._blaming_the_issuer():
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

    @contextmanager
    def _blaming_the_issuer(self) -> Iterator[None]:
        try:
            yield
        except (FetchError, ValueError) as error:
            code = error.document.get("error") if isinstance(error, FetchError) else None
            detail = f"{self._settings.issuer}: {error}{f' ({code})' if code else ''}."
            raise Problem(502, "The identity provider cannot be used", detail) from None

    def _verified(self, token: str, keys: list[jwt.PyJWK]) -> dict[str, Any]:
        """The ID token's claims, once its signature, issuer, audience and times have been checked."""
        ours: Any = {"audience": self._settings.client_id, "issuer": self._settings.issuer}
        required: Any = {"require": ["iss", "sub", "aud", "exp", "iat", "nonce"]}
        for key in keys:
            with suppress(jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                return jwt.decode(token, key, [key.algorithm_name], required, leeway=LEEWAY_SECONDS, **ours)
        raise jwt.InvalidTokenError("None of the issuer's keys signed it")
