"""The configuration file's model. A field's docstring is its entry in the reference."""

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, ValidationInfo, model_validator

from schemas.config import checks
from schemas.config.alerts import Alerts
from schemas.config.base import Address, AnyCase, HostPort, HttpUrl, LocalPath, Section, ServerTls
from schemas.config.console import Console
from schemas.config.detection import CustomClass, Deep, Mask
from schemas.config.identity import Issuer
from schemas.config.launch import Launch
from schemas.config.limits import Limits
from schemas.config.log import Kafka
from schemas.config.policy import BUILT_IN_PROFILES, Machine, Names, Profile
from schemas.config.routes import Endpoint, Route
from schemas.config.store import ClickHouse, Evidence, SharedState

ROUTE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"

RouteName = Annotated[str, StringConstraints(pattern=ROUTE_NAME)]
ClassName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$", max_length=40)]


def _origin(url: str) -> str:
    parts = urlsplit(url)
    if not (parts.scheme and parts.hostname) or parts.port == 0:
        raise ValueError("must be an origin, such as https://app.example.com or chrome-extension://ID")
    return url


class Config(Section):
    """A Customs configuration."""

    listen: Address = "127.0.0.1:8080"
    """Where MCP traffic arrives."""
    admin_listen: Address = "127.0.0.1:8081"
    """Where `/healthz`, `/readyz`, `/metrics` and the console are served."""
    public_url: HttpUrl | None = None
    """How callers reach `listen`. Absent: `http://<listen>`."""
    tls: ServerTls | None = None
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    """Browser origins that may call, of any scheme, beside the public URL's own."""
    allowed_hosts: list[str] = []
    """`Host` values to accept, beside the public URL's and the listening address."""
    workers: int = Field(1, ge=1, le=256)
    """Gateway processes behind the one port."""
    data_dir: LocalPath = Field(".customs")  # type: ignore[assignment]
    """The journal, the embedded store and the control state."""
    keys_dir: LocalPath | None = None
    """Keys, which replicas must share. Absent: `keys` in the data directory."""
    kafka: Kafka | None = None
    """Absent: the embedded journal."""
    clickhouse: ClickHouse | None = None
    """Absent: the embedded engine."""
    state: SharedState | None = None
    """Absent: SQLite in the data directory."""
    issuers: list[Issuer] = []
    development_tokens: bool = False
    """Accept tokens minted by `customs token`. For trying Customs without an identity provider."""
    known_destinations: Names = []
    """Globs of addresses, URLs and names to which a contained agent may always send."""
    routes: dict[RouteName, Route] = {}
    endpoints: dict[RouteName, Endpoint] = {}
    machines: dict[str, Machine] = {}
    """Unattended agents, by agent id. Any other token with no person gets 403."""
    profiles: dict[Annotated[str, AnyCase], Profile] = {}
    """Your own profiles, by name."""
    masks: dict[Annotated[str, AnyCase], Mask] = {}
    """By class: a hint of the value to leave in its marker, where the action is `redact`."""
    classes: dict[ClassName, CustomClass] = {}
    """Your own classes of data, by name."""
    deep: Deep = Field(default_factory=Deep)
    limits: Limits = Field(default_factory=Limits)
    alerts: Alerts = Field(default_factory=Alerts)
    evidence: Evidence = Field(default_factory=Evidence)
    console: Console = Field(default_factory=Console)
    launch: Launch | None = None
    """Absent: `customs launch` refuses everything."""

    _files: list[Path] = []

    @property
    def base_url(self) -> str:
        """The public URL in canonical form: scheme and host in lower case, and no trailing slash."""
        parts = urlsplit(self.public_url or f"{'https' if self.tls else 'http'}://{self.listen}")
        return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"

    @property
    def console_url(self) -> str:
        """Where links to the console lead."""
        return (self.console.url or f"http://{self.admin_listen.replace('0.0.0.0', '127.0.0.1')}").rstrip("/")

    @property
    def private_paths(self) -> list[Path]:
        """The folders and files that hold the record, the keys, and what `${file:…}` has read."""
        own = (self.data_dir, self.keys_dir, self.tls.key_file if self.tls else None)
        return [*filter(None, own), *self._files]

    def resource_uri(self, name: str) -> str:
        """Of a route or an endpoint."""
        return f"{self.base_url}/{name}/mcp"

    @property
    def doors(self) -> dict[str, Route | Endpoint]:
        """Whatever has a URL, by name: each route, and each endpoint."""
        return {**self.routes, **self.endpoints}

    def profile_of(self, route: str) -> Profile:
        name = self.routes[route].profile or ""
        return self.profiles.get(name) or Profile(**BUILT_IN_PROFILES.get(name, {}))

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._files = (info.context or {}).get("files", [])
        checks.class_names(self)
        checks.profiles(self)
        checks.patterns(self)
        checks.endpoints(self)
        checks.children_are_kept_out(self, (info.context or {}).get("folder"))
        checks.distinct_audiences(self)
        checks.distinct_issuers(self)
        checks.state_is_shared(self)
        return self


__all__ = ["ROUTE_NAME", "Config", "HostPort"]
