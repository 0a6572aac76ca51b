"""Settings for callers' tokens, and for the credentials that upstreams get instead."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from schemas.config.base import AnyCase, ClientTls, HttpsUrl, LocalFile, Section

Preset = Literal["generic", "keycloak", "entra", "okta", "auth0"]


def _one_key(path: Any) -> Any:
    return [path] if isinstance(path, str) else path


# Claim names may hold dots, so a nested claim is a list of keys and a string is never split.
ClaimPath = Annotated[
    list[str], Field(min_length=1), BeforeValidator(_one_key, json_schema_input_type=str | list[str])
]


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


Credential = Annotated[StaticCredential | OAuthCredential | SignedCredential, Field(discriminator="type")]
