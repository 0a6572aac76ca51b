"""The credential that an upstream gets. It is never the caller's token, and is good nowhere else."""

import asyncio
import base64
import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jwt
from cachetools import LRUCache
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from gateway.identity.fetch import FetchError, access_token_in, fetch_json
from gateway.identity.secret import Secret
from gateway.identity.verifier import Token
from gateway.refusal import Refusal, upstream_fault
from infra.keys import Keys
from infra.tasks import once
from schemas.clock import Clock
from schemas.config import Config
from schemas.config.identity import OAuthCredential, SignedCredential, StaticCredential
from schemas.config.routes import Route

MAX_CACHED_CREDENTIALS = 10_000
SIGNED_TOKEN_SECONDS = 120
ASSUMED_TOKEN_SECONDS = 60
RENEW_AT = 0.8  # of a token's life

_RULE = "upstream.credential"
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"


class Issued(NamedTuple):
    """One credential. A call sends it, and scrubs what comes back with that same one's `secret`."""

    header: str
    value: str
    secret: Secret  # it, and the few before it, which a server with sessions may remember
    renew_at: float
    holder: object = None  # whose it is, where each person has their own
    env: Mapping[str, str] = {}  # what a person's own stdio child gets instead of the header
    stands: Callable[[], Awaitable[bool]] | None = None  # if the person can take it back: that they have not


NO_CREDENTIAL = Issued("", "", Secret(), math.inf)


class CredentialSource(Protocol):
    async def issue(self, caller: Token | None) -> Issued:
        """The credential to send now. `caller` may be None only if the server does not know the person."""

    async def renew(self, rejected: Issued, status: int, challenge: str, again: bool) -> Issued | None:
        """What to send instead, if anything, after a server's challenge. `again` if this was sent instead."""


class Signer:
    """Signs tokens for upstreams with the ring's first key, and publishes them all."""

    def __init__(self, issuer: str, secrets: Sequence[bytes]) -> None:
        self._issuer = issuer
        # Dropping a bit keeps the number below the curve's order.
        keys = [ec.derive_private_key(int.from_bytes(s) // 2 + 1, ec.SECP256R1()) for s in secrets]
        self.key_set = {"keys": [_public_jwk(key) for key in keys]}
        self._key = jwt.Key.load(keys[0], "ES256")

    def sign(self, caller: Token, audience: str, now: int) -> str:
        principal = caller.principal
        subject = principal.agent if principal.unattended else principal.person  # a machine is not its person
        claims = {
            "iss": self._issuer,
            "aud": audience,
            "sub": subject,
            "sub_id": {"format": "iss_sub", "iss": principal.issuer, "sub": subject},  # RFC 9493
            "act": {"sub": principal.agent},
            "iat": now,
            "exp": now + SIGNED_TOKEN_SECONDS,
        }
        return jwt.encode(claims, self._key, headers={"kid": self.key_set["keys"][0]["kid"]})


def signer_of(config: Config, keys: Keys) -> Signer | None:
    signs = any(route.credential and route.credential.type == "signed" for route in config.routes.values())
    return Signer(config.base_url, keys.ring("upstream")) if signs else None


def _public_jwk(key: ec.EllipticCurvePrivateKey) -> dict[str, Any]:
    jwk = ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    return {**jwk, "kid": hashlib.sha256(jwk["x"].encode()).hexdigest()[:16], "alg": "ES256", "use": "sig"}


class Credentials:
    """One route's credentials. Concurrent calls for one person share one request to the issuer."""

    def __init__(self, route: Route, signer: Signer | None, clock: Clock = time) -> None:
        self._route, self._signer, self._clock = route, signer, clock
        self._issued: LRUCache[object, Issued] = LRUCache(MAX_CACHED_CREDENTIALS)
        self._obtaining: dict[object, asyncio.Task[Issued]] = {}

    async def issue(self, caller: Token | None) -> Issued:
        if not self._route.credential:
            return NO_CREDENTIAL
        holder = None
        if caller and self._route.knows_person:
            holder = caller.principal.owner, caller.principal.agent, caller.principal.scopes
        if (issued := self._issued.get(holder)) and self._clock.time() < issued.renew_at:
            return issued
        return await once(
            self._obtaining, holder, partial(self._renew, holder, caller, issued or NO_CREDENTIAL)
        )

    async def renew(self, rejected: Issued, status: int, challenge: str, again: bool) -> None:
        """Has the next call obtain a new credential."""
        if (issued := self._issued.get(rejected.holder)) and issued.value == rejected.value:
            self._issued[rejected.holder] = issued._replace(renew_at=0)

    async def _renew(self, holder: object, caller: Token | None, previous: Issued) -> Issued:
        header, value, seconds = await self._obtain(caller)
        secret, renew_at = previous.secret.renewed(value), self._clock.time() + seconds * RENEW_AT
        issued = self._issued[holder] = Issued(header, value, secret, renew_at, holder)
        return issued

    async def _obtain(self, caller: Token | None) -> tuple[str, str, float]:
        """A header's name and value, and how many seconds it is good for."""
        credential, upstream = self._route.credential, self._route.address
        if isinstance(credential, StaticCredential):
            return credential.header, credential.value.get_secret_value().strip(), math.inf
        if isinstance(credential, SignedCredential):
            assert caller and self._signer
            token = self._signer.sign(caller, credential.audience or upstream, int(self._clock.time()))
            seconds = SIGNED_TOKEN_SECONDS
        else:
            assert isinstance(credential, OAuthCredential)
            token, seconds = await _request_token(credential, _form(credential, upstream, caller))
        if caller and caller.text == token:
            raise upstream_fault("not_forwarded", "the issuer gave back the caller's own token", rule=_RULE)
        return "Authorization", f"Bearer {token}", seconds


def _form(credential: OAuthCredential, upstream: str, caller: Token | None) -> dict[str, str]:
    form = {"scope": credential.scope, "audience": credential.audience, "resource": credential.resource}
    # Entra names the upstream by a scope, and rejects a resource beside it.
    named_by_scope = credential.type == "on_behalf_of" or (credential.scope or "").endswith("/.default")
    if not (credential.resource or credential.audience or named_by_scope):
        form["resource"] = upstream
    if credential.type == "client_credentials" or caller is None:
        form["grant_type"] = "client_credentials"
    elif credential.type == "token_exchange":
        form["grant_type"] = "urn:ietf:params:oauth:grant-type:token-exchange"
        form |= {"subject_token": caller.text, "subject_token_type": _ACCESS_TOKEN}
        form["requested_token_type"] = _ACCESS_TOKEN
    else:
        form["grant_type"] = "urn:ietf:params:oauth:grant-type:jwt-bearer"
        form |= {"assertion": caller.text, "requested_token_use": "on_behalf_of"}
    return {name: value for name, value in form.items() if value}


async def _request_token(credential: OAuthCredential, form: dict[str, str]) -> tuple[str, int]:
    try:
        answer = await fetch_json(credential.token_url, credential.tls, form=form, client=credential)
        seconds = str(answer.get("expires_in"))
        return access_token_in(answer), int(seconds) if seconds.isdecimal() else ASSUMED_TOKEN_SECONDS
    except FetchError as error:
        if isinstance(challenge := error.document.get("claims"), str):
            # Conditional Access wants more of the person, which only their client can ask them for.
            data = {"error": "insufficient_claims", "claims": base64.b64encode(challenge.encode()).decode()}
            raise Refusal(
                "token.claims", "the issuer asks for a new sign-in", status=401, data=data
            ) from None
        reason = f"no credential for the upstream: {error.explained}"
        raise upstream_fault("not_forwarded", reason, rule=_RULE) from None
