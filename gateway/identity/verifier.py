"""Verifies bearer tokens: signature or introspection, issuer, expiry and audience."""

import math
import re
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import jwt
from cachetools import FIFOCache

from gateway.identity import development
from gateway.identity.fetch import FetchError, fetch_json
from gateway.identity.issuers import IssuerKeys, names_of
from gateway.identity.principal import Principal, as_machine, resolve, with_implied_scopes
from gateway.identity.secret import Secret
from gateway.refusal import Refusal, unavailable
from infra.keys import Keys
from schemas.clock import Clock
from schemas.config import Config
from schemas.config.identity import Claims, Issuer
from schemas.config.policy import Machine

MAX_CACHED_TOKENS = 10_000
MAX_INTROSPECTIONS = 64
CLOCK_SKEW_SECONDS = 30  # for `iat` and `nbf`; expiry gets none

_SCHEME_AND_HOST = re.compile(r"https?://[^/]*", re.IGNORECASE)
_BEARER_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # RFC 6750, section 2.1


@dataclass(frozen=True, slots=True)
class Token:
    """A verified token."""

    text: str = field(repr=False)
    secret: Secret
    principal: Principal
    audiences: frozenset[str]
    expires: float
    trusted_until: float
    issuer: IssuerKeys | None  # with the key set that verified it, so that a rotation ends the trust
    keys: Sequence[jwt.PyJWK]


def fold_audience(audience: str) -> str:
    """Only the scheme and the host ignore letter case."""
    match = _SCHEME_AND_HOST.match(audience)
    return match[0].lower() + audience[match.end() :] if match else audience


def invalid(rule: str, reason: str) -> Refusal:
    return Refusal(f"token.{rule}", reason, status=401)


def _unverifiable(reason: str) -> Refusal:
    return unavailable("token.unverifiable", reason)


def require_person(principal: Principal) -> None:
    if not principal.person:
        reason = f"no person is behind this token: {principal.why}"
        raise Refusal("identity.no_person", reason, status=403)
    if not principal.agent:
        raise Refusal("identity.no_agent", "this token names no client or agent", status=403)


class Verifier:
    def __init__(
        self,
        issuers: Sequence[Issuer],
        development_secrets: Sequence[bytes] = (),
        previous: Sequence[IssuerKeys] = (),
        clock: Clock = time,
        machines: Mapping[str, Machine] = {},
    ) -> None:
        """Issuers whose settings have not changed since `previous` keep their keys."""
        self.issuers = [
            next((kept for kept in previous if kept.settings == issuer), None) or IssuerKeys(issuer, clock)
            for issuer in issuers
        ]
        self._by_name = {name: issuer for issuer in self.issuers for name in names_of(issuer.settings)}
        self._introspecting = next((issuer for issuer in self.issuers if issuer.settings.introspection), None)
        self._development_keys = development.verification_keys(development_secrets)
        self._verified: FIFOCache[str, Token] = FIFOCache(MAX_CACHED_TOKENS)
        self._clock, self._machines = clock, machines
        self._introspections = 0

    async def verify(self, authorization: str | None, audiences: Set[str]) -> Token:
        """Checks an Authorization header. Expiry, keys and audience are checked even on a cached token."""
        if not authorization:
            raise invalid("missing", "a bearer token is required")
        token = self._verified.get(authorization)
        if (
            not token
            or self._clock.time() >= token.trusted_until
            or (token.issuer and token.issuer.keys is not token.keys)
        ):
            token = await self._verify(authorization)
            token = replace(token, principal=as_machine(token.principal, self._machines))
            self._verified[authorization] = token
        if audiences.isdisjoint(token.audiences):
            raise invalid("audience", "the token's audience is not this server")
        return token

    def check_still_trusted(self, token: Token, audiences: Set[str]) -> None:
        """Raises if a token that an earlier configuration accepted has lost its issuer or its audience."""
        names = {issuer.settings.issuer for issuer in self.issuers}
        if not (token.principal.issuer in names if token.issuer else self._development_keys):
            raise invalid("issuer", "the token's issuer is no longer one of the configured `issuers`")
        if token.principal.unattended and token.principal.agent not in self._machines:
            raise Refusal("identity.no_person", "the agent is no longer one of `machines`", status=403)
        if audiences.isdisjoint(token.audiences):
            raise invalid("audience", "the token's audience is not this server")

    async def _verify(self, authorization: str) -> Token:
        scheme, _, text = authorization.partition(" ")
        if scheme.lower() != "bearer" or not _BEARER_TOKEN.fullmatch(text := text.strip()):
            raise invalid("malformed", "the Authorization header must be `Bearer` and a token")
        try:
            unverified = jwt.decode_complete(text, options={"verify_signature": False})
        except jwt.PyJWTError:
            return await self._introspect(text)
        header, name = unverified["header"], str(unverified["payload"].get("iss"))
        if name == development.ISSUER and self._development_keys:
            return _token(self._clock.time(), text, _decode(text, name, self._development_keys, header), None)
        if not (issuer := self._by_name.get(name)):
            raise invalid("issuer", "the token's issuer is not one of the configured `issuers`")
        if not _candidates(issuer.keys, header):
            await issuer.refresh_for_unknown_key()
        if not issuer.keys:
            if issuer.settings.introspection:
                return await self._introspect(text)
            raise _unverifiable("the issuer's keys have not been fetched yet")
        return _token(self._clock.time(), text, _decode(text, name, issuer.keys, header), issuer)

    async def _introspect(self, text: str) -> Token:
        issuer = self._introspecting
        if not issuer or not (client := issuer.settings.introspection):
            raise invalid("malformed", "the token is not a JWT, and no issuer has `introspection`")
        if self._introspections >= MAX_INTROSPECTIONS:
            raise _unverifiable(f"{MAX_INTROSPECTIONS} tokens are being introspected already")
        self._introspections += 1
        try:
            if not client.url and not issuer.metadata:
                await issuer.refresh_for_unknown_key()
            claims = await fetch_json(
                client.url or str(issuer.metadata.get("introspection_endpoint")),
                issuer.settings.tls,
                learnt_from=None if client.url else issuer.settings.issuer,
                form={"token": text},
                client=client,
            )
        except FetchError:
            raise _unverifiable("the issuer's introspection endpoint failed") from None
        finally:
            self._introspections -= 1
        if claims.get("active") is not True:
            raise invalid("inactive", "the issuer says that the token is not active")
        if claims.get("iss", issuer.settings.issuer) != issuer.settings.issuer:
            raise invalid("issuer", "the token belongs to another issuer")
        if issuer.settings.preset == "keycloak":
            # Its introspection adds client_id for everyone, where in a JWT that marks a service account.
            claims.pop("client_id", None)
        return _token(self._clock.time(), text, claims, issuer, client.cache_seconds)


def verifier_of(
    config: Config, keys: Keys, clock: Clock = time, previous: Verifier | None = None
) -> Verifier:
    secrets = keys.ring("development") if config.development_tokens else ()
    return Verifier(config.issuers, secrets, previous.issuers if previous else (), clock, config.machines)


def _candidates(keys: Sequence[jwt.PyJWK], header: dict[str, Any]) -> list[jwt.PyJWK]:
    """The key fixes the algorithm; the token's header only chooses among keys."""
    key_id = header.get("kid")
    named = [key for key in keys if key_id is None or key.key_id in (key_id, None)]
    return [key for key in named if key.algorithm_name == header.get("alg")]


def _decode(text: str, issuer: str, keys: Sequence[jwt.PyJWK], header: dict[str, Any]) -> dict[str, Any]:
    for key in _candidates(keys, header):
        try:
            return jwt.decode(
                text,
                key,
                [key.algorithm_name],
                issuer=issuer,
                leeway=CLOCK_SKEW_SECONDS,
                options={
                    "require": ["exp", "iss", "aud"],
                    "verify_aud": False,
                    "verify_sub": False,
                    "enforce_minimum_key_length": True,
                },
            )
        except jwt.InvalidSignatureError:
            continue
        except jwt.ExpiredSignatureError:
            raise invalid("expired", "the token has expired") from None
        except (jwt.PyJWTError, TypeError, OverflowError) as error:
            raise invalid("invalid", f"the token is not valid: {error}") from None
    raise invalid("signature", "the token is not signed by a key of its issuer")


def _token(
    now: float, text: str, claims: dict[str, Any], issuer: IssuerKeys | None, trust: float = math.inf
) -> Token:
    expires, audience = claims.get("exp", math.inf), claims.get("aud")
    if not isinstance(expires, int | float) or not expires > now:
        raise invalid("expired", "the token has expired")
    if "cnf" in claims:
        raise invalid(
            "invalid", "the token is bound to its holder's key, and cannot be used as a bearer token"
        )
    if issuer:
        principal = resolve(claims, issuer.settings.issuer, issuer.settings.preset, issuer.settings.claims)
        principal = with_implied_scopes(principal, issuer.settings)
    else:
        principal = resolve(claims, development.ISSUER, "generic", Claims())
    listed = audience if isinstance(audience, list) else [audience]
    audiences = frozenset(fold_audience(name) for name in listed if isinstance(name, str))
    trusted_until = min(expires, now + trust)
    keys = issuer.keys if issuer else ()
    return Token(text, Secret(text), principal, audiences, expires, trusted_until, issuer, keys)
