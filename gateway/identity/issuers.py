"""An issuer's metadata and keys: the last good set, kept fresh in the background."""

import asyncio
import logging
import re
import time
from typing import Any

import jwt
import orjson
from yarl import URL

from gateway.identity.fetch import FetchError, fetch_json
from gateway.policy.rates import Bucket
from infra.config_file import read_text
from schemas.clock import Clock
from schemas.config.identity import Issuer, Preset
from schemas.errors import ConfigError

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 300
RETRY_SECONDS = 5
# An unknown key id may mean a rotation, or an attempt to make us fetch. It buys this many fetches.
UNKNOWN_KEY_BURST, UNKNOWN_KEY_SECONDS = 2, 10

_ENTRA_ISSUER = re.compile(
    r"https://(?:sts\.windows\.net/([\w-]+)/|login\.microsoftonline\.com/([\w-]+)/v2\.0)"
)
_RSA_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]


def names_of(issuer: Issuer) -> set[str]:
    """The `iss` values that stand for this issuer. An Entra tenant has one for each token version."""
    match = _ENTRA_ISSUER.fullmatch(issuer.issuer) if issuer.preset == "entra" else None
    if not match:
        return {issuer.issuer}
    tenant = match[1] or match[2]
    return {f"https://sts.windows.net/{tenant}/", f"https://login.microsoftonline.com/{tenant}/v2.0"}


async def discover(issuer: Issuer) -> dict[str, Any]:
    """OpenID Connect's address, then RFC 8414's."""
    url = URL(issuer.issuer)
    try:
        metadata = await fetch_json(
            f"{issuer.issuer.rstrip('/')}/.well-known/openid-configuration", issuer.tls
        )
    except FetchError as first:
        try:
            path = f"/.well-known/oauth-authorization-server{url.path.rstrip('/')}"
            metadata = await fetch_json(str(url.with_path(path)), issuer.tls)
        except FetchError:
            raise first from None
    if metadata.get("issuer") != issuer.issuer:
        raise FetchError(f"its metadata is for the issuer {metadata.get('issuer')!r}; the two must be equal")
    return metadata


def offers_pkce(metadata: dict[str, Any], preset: Preset = "generic") -> bool:
    """Entra supports S256, and leaves that out of its metadata."""
    is_entra = preset == "entra" or _ENTRA_ISSUER.fullmatch(str(metadata.get("issuer")))
    methods = metadata.get("code_challenge_methods_supported", ["S256"] if is_entra else None)
    return isinstance(methods, list) and "S256" in methods


def signing_keys(document: Any) -> list[jwt.PyJWK]:
    """The set's public signing keys, once for each algorithm that they may be used with."""
    listed, keys = document.get("keys") if isinstance(document, dict) else None, []
    for jwk in listed if isinstance(listed, list) else []:
        if not isinstance(jwk, dict) or jwk.get("kty") == "oct" or jwk.get("use", "sig") != "sig":
            continue
        public = {name: value for name, value in jwk.items() if name != "d"}
        for algorithm in _RSA_ALGORITHMS if jwk.get("kty") == "RSA" and "alg" not in jwk else [None]:
            try:
                keys.append(jwt.PyJWK(public, algorithm))
            except (jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
                continue
    if not keys:
        raise ValueError('it holds no usable public key; a key set looks like {"keys": [...]}')
    return keys


class IssuerKeys:
    """`keys` is replaced, never changed, and only when the issuer's set has changed."""

    def __init__(self, settings: Issuer, clock: Clock = time) -> None:
        self.settings, self._clock = settings, clock
        self.keys: list[jwt.PyJWK] = []
        self.metadata: dict[str, Any] = {}
        self.problem: str | None = None
        self._document: Any = None
        self._due = 0.0
        self._refreshing: asyncio.Task[None] | None = None
        self._unknown_keys = Bucket(UNKNOWN_KEY_BURST, 1 / UNKNOWN_KEY_SECONDS, clock)
        if settings.jwks_file:
            try:
                self._read_file()
            except ValueError as error:
                raise ConfigError(f"{settings.jwks_file}: is not a JSON key set: {error}") from None

    def refresh_if_due(self) -> None:
        if self._clock.monotonic() >= self._due:
            self._start()

    async def refresh(self) -> None:
        await asyncio.shield(self._start())

    async def refresh_for_unknown_key(self) -> None:
        if (self._refreshing and not self._refreshing.done()) or self._unknown_keys.take():
            await self.refresh()

    def _start(self) -> asyncio.Task[None]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        return self._refreshing

    async def _refresh(self) -> None:
        try:
            await self._load()
        except (FetchError, ConfigError, ValueError) as error:
            if self.problem != str(error):
                logger.warning("issuer %s: %s; its last good keys stay in use", self.settings.issuer, error)
            self.problem = str(error)
        else:
            self.problem = None
        soon = self.problem or self.settings.jwks_file
        self._due = self._clock.monotonic() + (RETRY_SECONDS if soon else REFRESH_SECONDS)

    async def _load(self) -> None:
        settings, opaque = self.settings, self.settings.introspection
        if (not opaque.url) if opaque else not (settings.jwks_file or settings.jwks_url):
            first, self.metadata = not self.metadata, await discover(settings)
            if first and not offers_pkce(self.metadata, settings.preset):
                logger.warning("issuer %s does not advertise PKCE S256, which clients need", settings.issuer)
        if settings.jwks_file:
            self._read_file()
        elif settings.jwks_url:
            self._adopt(await fetch_json(settings.jwks_url, settings.tls))
        elif isinstance(learnt := self.metadata.get("jwks_uri"), str):
            self._adopt(await fetch_json(learnt, settings.tls, learnt_from=settings.issuer))
        elif not opaque:
            raise FetchError("its metadata has no jwks_uri")

    def _read_file(self) -> None:
        assert self.settings.jwks_file
        self._adopt(orjson.loads(read_text(self.settings.jwks_file)))

    def _adopt(self, document: Any) -> None:
        if not self.keys or document != self._document:
            self.keys, self._document = signing_keys(document), document
