"""Settings of the web console."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from schemas.config.base import AnyCase, ClientTls, HttpsUrl, HttpUrl, Section, require_https
from schemas.config.identity import Claims, Preset

MAX_SESSION_HOURS = 24 * 30


class Members(Section):
    """Whoever matches any one entry, by the claims of their ID token."""

    roles: list[str] = []
    """Roles at the issuer."""
    groups: list[str] = []
    """Groups at the issuer."""
    people: list[str] = []
    """Values of `sub`."""


class Oidc(Section):
    """Sign-in with OpenID Connect. Its redirect URIs are `/sign-in/callback` under `console.url`, and
    `/me/sign-in/callback` under `public_url`.
    """

    issuer: HttpsUrl
    """The `iss` of its ID tokens, exactly. Its metadata must offer PKCE with S256."""
    client_id: str = Field(min_length=1)
    """The console's client id there."""
    client_secret: SecretStr | None = None
    """Absent: the console is a public client."""
    scopes: list[str] = ["profile"]
    """What to ask for, beside `openid`."""
    preset: Annotated[Preset, AnyCase] = "generic"
    """Where its tokens hold roles."""
    claims: Claims = Field(default_factory=Claims)
    viewers: Members = Field(default_factory=Members)
    """Who may read every page."""
    approvers: Members = Field(default_factory=Members)
    """Who may also approve, quarantine, suspend and triage."""
    tls: ClientTls | None = None

    @model_validator(mode="after")
    def _admits_someone(self) -> Self:
        if not any(who.roles or who.groups or who.people for who in (self.viewers, self.approvers)):
            raise ValueError("nobody could sign in; name a role, group or person under viewers or approvers")
        return self


class Console(Section):
    """Who may sign in to the console."""

    url: HttpUrl | None = None
    """How browsers reach `admin_listen`, when that is through a proxy or by a host name."""
    oidc: Oidc | None = None
    """Absent: a one-time link signs in whoever can run `customs` on this machine, as an approver."""
    session_hours: float = Field(8, gt=0, le=MAX_SESSION_HOURS)
    """How long a sign-in lasts."""

    @field_validator("url")
    @classmethod
    def _origin_only(cls, url: str | None) -> str | None:
        if url and any(part.strip("/") for part in urlsplit(url)[2:]):
            raise ValueError("must have no path: the console is served at the root of its host")
        return url

    @model_validator(mode="after")
    def _private_redirect(self) -> Self:
        if self.oidc and self.url:
            try:
                require_https(self.url)
            except ValueError as error:
                raise ValueError(f"with oidc, url {error}") from None
        return self
