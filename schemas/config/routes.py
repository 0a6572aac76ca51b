"""An MCP server behind the gateway."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from schemas.config.base import AnyCase, ClientTls, HttpsUrl, HttpUrl, Section
from schemas.config.identity import Credential
from schemas.config.policy import Agent, Grants, Labels, Names, Tool, keyed_grants


def _no_password(url: str) -> str:
    if "@" in url.split("/")[2]:
        raise ValueError("must not hold a user name or password: set `credential` instead")
    return url


def _none_is_empty(value: Any) -> Any:
    return {} if value is None else value


Agents = Annotated[dict[str, Grants], BeforeValidator(_none_is_empty)]


class Timeouts(Section):
    """How long to wait for an upstream, in seconds."""

    connect: float = Field(10, gt=0)
    """For a connection."""
    idle: float = Field(300, gt=0)
    """For the next bytes of a reply. Subscriptions have no such limit."""
    total: float = Field(3600, gt=0)
    """For a whole call, however much progress it reports. Subscriptions have no such limit."""


class Route(Section):
    """One MCP server, served at `/<name>/mcp`."""

    upstream: Annotated[HttpUrl, AfterValidator(_no_password)]
    """The server's Streamable HTTP endpoint."""
    legacy: bool = False
    """Also serve revisions 2025-03-26 to 2025-11-25."""
    agents: Agents = {}
    """A grant or a list of them, by agent id or glob. An agent that no key matches gets nothing."""
    profile: Annotated[str, AnyCase] | None = None
    """`workspace`, `internal` or one of `profiles`. Absent: the strict defaults."""
    observe: bool = False
    """Record what the actions on data would be, and do not take them."""
    shadow: Agents | None = None
    """A candidate for `agents`, which is evaluated and recorded but not enforced."""
    audiences: Names = []
    """Token audiences to accept beside the route's resource URI."""
    scopes: Names = []
    """Scopes that clients are told to ask for."""
    authorization_servers: list[HttpsUrl] = []
    """Where clients are told to sign in, if that is not their tokens' `iss`. Absent: the issuers."""
    methods: Names = []
    """Methods outside the protocol's core that the route's agents may call."""
    labels: Labels | None = None
    """Whether its tools read `private` data or `untrusted` content, send `outbound`, or are `destructive`."""
    tools: dict[str, Tool] = {}
    """Labels and places, by tool name or glob."""
    handles: Names = []
    """Fields of tool results and arguments that hold a state handle, to be sealed to the person."""
    pinning: Annotated[Literal["first_sight", "review", "alert"], AnyCase] = "first_sight"
    """Pin a tool's definition when it is first seen, withhold it until approved, or only alert on changes."""
    wait_for_deep: bool = False
    """Run the deep tier on each result before releasing it."""
    credential: Credential | None = None
    """What the upstream gets instead of the caller's token. Absent: nothing."""
    tls: ClientTls | None = None
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @property
    def connects(self) -> bool:
        return self.credential is not None and self.credential.type == "connect"

    @property
    def grants(self) -> list[Agent]:
        """Those of every agent."""
        return [grant for grants in self.agents.values() for _, grant in keyed_grants("", grants)]

    @property
    def knows_person(self) -> bool:
        return self.credential is not None and self.credential.type not in ("static", "client_credentials")
