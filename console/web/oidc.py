"""The authorization code flow with PKCE: OpenID Connect Core, section 3.1, and RFC 7636."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any, Final

import jwt
from yarl import URL

from console.web.render import Problem
from console.web.sessions import Session
from gateway.identity.fetch import FetchError, fetch_json
from gateway.identity.issuers import discover, offers_pkce, signing_keys
from gateway.identity.principal import resolve
from schemas.config.base import require_https
from schemas.config.console import Members, Oidc
from schemas.config.identity import Issuer, OAuthClient

LEEWAY_SECONDS: Final = 60


class Provider:
    """Sign-ins are rare, so each fetches the issuer's metadata and keys afresh."""

    def __init__(self, settings: Oidc, console: URL) -> None:
        self._settings = settings
        self._client = {
            "client_id": settings.client_id,
            "redirect_uri": str(console.with_path("/sign-in/callback")),
        }

    async def authorization_url(self, state: str, nonce: str, verifier: str) -> URL:
        with self._blaming_the_issuer():
            endpoint = URL(require_https((await self._metadata())["authorization_endpoint"]))
        return endpoint.update_query(
            **self._client,
            response_type="code",
            scope=" ".join(dict.fromkeys(["openid", *self._settings.scopes])),
            state=state,
            nonce=nonce,
            code_challenge=base64.urlsafe_b64encode(sha256(verifier.encode()).digest()).rstrip(b"=").decode(),
            code_challenge_method="S256",
        )

    async def session(self, code: str, nonce: str, verifier: str) -> Session:
        settings, secret = self._settings, self._settings.client_secret
        form = {**self._client, "grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        client = OAuthClient(client_id=settings.client_id, client_secret=secret) if secret else None
        with self._blaming_the_issuer():
            metadata = await self._metadata()
            tokens = await fetch_json(
                metadata["token_endpoint"],
                settings.tls,
                learnt_from=settings.issuer,
                form=form,
                client=client,
            )
            key_set = await fetch_json(metadata["jwks_uri"], settings.tls, learnt_from=settings.issuer)
            keys = signing_keys(key_set)
        try:
            claims = self._verified(str(tokens.get("id_token")), keys, nonce)
        except jwt.PyJWTError as error:
            raise Problem(403, "The issuer's ID token was refused", f"{error}.") from None
        return self._admitted(claims)

    async def _metadata(self) -> dict[str, Any]:
        metadata = await discover(Issuer(issuer=self._settings.issuer, tls=self._settings.tls))
        if not offers_pkce(metadata):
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

    def _verified(self, token: str, keys: list[jwt.PyJWK], nonce: str) -> dict[str, Any]:
        """Section 3.1.3.7."""
        for key in keys:
            with suppress(jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                claims = jwt.decode(
                    token,
                    key,
                    [key.algorithm_name],
                    {"require": ["iss", "sub", "aud", "exp", "iat", "nonce"]},
                    audience=self._settings.client_id,
                    issuer=self._settings.issuer,
                    leeway=LEEWAY_SECONDS,
                )
                break
        else:
            raise jwt.InvalidTokenError("None of the issuer's keys signed it")
        if claims["nonce"] != nonce:
            raise jwt.InvalidTokenError("Its nonce belongs to another sign-in")
        if claims.get("azp", self._settings.client_id) != self._settings.client_id:
            raise jwt.InvalidTokenError("It was issued to another client")
        return claims

    def _admitted(self, claims: dict[str, Any]) -> Session:
        settings, subject = self._settings, claims["sub"]
        held = resolve(claims, settings.issuer, settings.preset, settings.claims)
        name = held.name or subject
        person = subject if name == subject else f"{name} ({subject})"

        def among(members: Members) -> bool:
            return bool(
                subject in members.people or held.roles & {*members.roles} or held.groups & {*members.groups}
            )

        if among(settings.approvers):
            return Session(person, name, "approver")
        if among(settings.viewers):
            return Session(person, name, "viewer")
        found = f"roles {sorted(held.roles)} and groups {sorted(held.groups)}"
        detail = f"The ID token of {person} has {found}. Neither console.oidc.viewers nor approvers match."
        raise Problem(403, "You have no role in this console", detail)
