"""Settings for callers' tokens, and for the credentials that upstreams get instead."""

from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator

from schemas.config.base import AnyCase, ClientTls, HttpsUrl, LocalFile, OneOrMore, Section

Preset = Literal["generic", "keycloak", "entra", "okta", "auth0"]

# Claim names may hold dots, so a nested claim is a list of keys and a string is never split.
ClaimPath = Annotated[list[str], Field(min_length=1), OneOrMore]


class Claims(Section):
    """Where to read each fact, instead of where the preset does. A list is a path of nested keys."""

    person: ClaimPath | None = None
    """The person's stable id."""
    name: ClaimPath | None = None
    """The person's name, for display."""
    agent: ClaimPath | None = None
    """The agent's id."""
    scopes: ClaimPath | None = None
    """A list, or a string with spaces between the scopes."""
    groups: ClaimPath | None = None
    """A list, or one group."""
    roles: ClaimPath | None = None
    """A list, or one role."""


class OAuthClient(Section):
    client_id: str
    """The gateway's own client id at the issuer."""
    client_secret: SecretStr
    """That client's secret."""


class Introspection(OAuthClient):
    """RFC 7662 introspection, for opaque tokens."""

    url: HttpsUrl | None = None
    """The endpoint. Absent: discovery."""
    cache_seconds: float = Field(30, ge=0)
    """How long an answer is trusted, and so how long a revoked token still works."""


class Issuer(Section):
    """An identity provider whose tokens are accepted."""

    issuer: HttpsUrl
    """The `iss` of its tokens, exactly."""
    preset: Annotated[Preset, AnyCase] = "generic"
    """How its tokens tell people from machines."""
    jwks_file: LocalFile | None = None
    """Its keys. Then nothing is fetched."""
    jwks_url: HttpsUrl | None = None
    """Where to fetch its keys. Absent: discovery."""
    claims: Claims = Field(default_factory=Claims)
    implied_scopes: dict[str, list[str]] = {}
    """For each broad scope, the narrower ones that it satisfies."""
    introspection: Introspection | None = None
    tls: ClientTls | None = None

    @model_validator(mode="after")
    def _one_source_of_keys(self) -> Self:
        if self.jwks_file and self.jwks_url:
            raise ValueError("give jwks_file or jwks_url, not both")
        return self


class StaticCredential(Section):
    """The same secret on every request."""

    type: Literal["static"]
    value: SecretStr
    """The header's whole value, such as `Bearer ${TOKEN}`."""
    header: str = Field("Authorization", pattern=r"^[A-Za-z0-9_-]+$")
    """The header's name."""


class OAuthCredential(OAuthClient):
    """A token from an authorization server: for the gateway itself, or exchanged for the person's."""

    type: Literal["client_credentials", "token_exchange", "on_behalf_of"]
    token_url: HttpsUrl
    """The token endpoint."""
    scope: str | None = None
    """Scopes to ask for. With `on_behalf_of` they name the upstream."""
    resource: str | None = None
    """The RFC 8707 resource. Absent: the upstream's URL, unless `audience` is given."""
    audience: str | None = None
    """The upstream's name at the issuer, for issuers that ask for one instead of a resource."""
    tls: ClientTls | None = None

    @model_validator(mode="after")
    def _bound_to_upstream(self) -> Self:
        if self.type == "on_behalf_of" and not self.scope:
            raise ValueError("on_behalf_of needs a scope that names the upstream, such as api://ID/.default")
        return self


class SignedCredential(Section):
    """A short-lived token, signed by the gateway, that names the person and the agent."""

    type: Literal["signed"]
    audience: str | None = None
    """Its `aud`. Absent: the upstream's URL."""


class ConnectCredential(Section):
    """Each person's own account at the server, which they connect in their browser."""

    type: Literal["connect"]
    client_id: str | None = None
    """A client with the redirect URI `<public_url>/me/callback/<route>`. Absent: Customs registers one."""
    client_secret: SecretStr | None = None
    """That client's secret."""
    scopes: list[str] = []
    """What to ask for. Absent: what the server names."""
    issuer: HttpsUrl | None = None
    """The authorization server, which may then be at a private address. Absent: the server names it."""
    key_header: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]+$")
    """People paste a key instead, which is sent in this header; in `Authorization`, after `Bearer`."""
    key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """For a stdio server: people paste a key, which their own child gets in this variable."""

    @model_validator(mode="after")
    def _one_way_to_connect(self) -> Self:
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret needs a client_id")
        if self.takes_key and (self.client_id or self.scopes or self.issuer):
            raise ValueError(
                "a pasted key takes the place of OAuth, so leave out client_id, scopes and issuer"
            )
        return self

    @property
    def takes_key(self) -> bool:
        return bool(self.key_header or self.key_env)


Credential = Annotated[
    StaticCredential | OAuthCredential | SignedCredential | ConnectCredential, Field(discriminator="type")
]
