"""An MCP server behind the gateway."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SecretStr,
    Tag,
    ValidationInfo,
    model_validator,
)

from schemas.config.base import AnyCase, ClientTls, HttpsUrl, HttpUrl, LocalPath, Section, one_line, or_else
from schemas.config.identity import ConnectCredential, Credential
from schemas.config.policy import Agent, Grants, Labels, Names, Tool, keyed_grants
from schemas.globs import Selection

# Of a tool, as an endpoint names it. Model providers refuse longer ones.
MAX_NAME_CHARACTERS = 64


def _no_password(url: str) -> str:
    if "@" in url.split("/")[2]:
        raise ValueError("must not hold a user name or password: set `credential` instead")
    return url


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _not_the_protocols(name: str) -> str:
    if _PROTOCOL_HEADER.fullmatch(name):
        raise ValueError("belongs to HTTP or to the protocol, and cannot be set or passed")
    return name


def _no_credential(name: str) -> str:
    if _CREDENTIAL_HEADER.search(name):
        raise ValueError("is a credential or a cookie, and the caller's own never reach a server")
    return name


_PROTOCOL_HEADER = re.compile(
    r"(?i)mcp-.*|content-.*|accept(-encoding)?|host|connection|keep-alive|te|trailer|transfer-encoding|upgrade"
    r"|expect|last-event-id|origin|traceparent|proxy-.*|customs-.*"
)
_CREDENTIAL_HEADER = re.compile(r"(?i)auth|cookie|token|secret|password|api-?key|jwt|assertion")

Text = Annotated[str, BeforeValidator(_as_text)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$"), AfterValidator(_not_the_protocols)]
Agents = Annotated[dict[str, Grants], or_else({})]


class Timeouts(Section):
    """How long to wait for an upstream, in seconds."""

    connect: float = Field(10, gt=0)
    """For a connection."""
    idle: float = Field(300, gt=0)
    """For the next bytes of a reply. Subscriptions have no such limit."""
    total: float = Field(3600, gt=0)
    """For a whole call, however much progress it reports. Subscriptions have no such limit."""


class Program(Section):
    """A server that Customs starts itself, and speaks to over stdio."""

    command: list[Text] = Field(min_length=1)
    """The program and its arguments. No shell reads them."""
    env: dict[str, Text] = {}
    """Its whole environment, beside `PATH` and `HOME`."""
    cwd: LocalPath = Field(".")  # type: ignore[assignment]
    """Where it starts."""
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """The digest that the program's file must have."""
    user: str | None = None
    """The operating-system user to run it as, which needs a gateway that may change user. Absent: ours."""
    confine: bool | None = None
    """Hide our data, keys and secret files from it. Absent: those outside its `cwd`, home and `/tmp`."""
    shared: bool = False
    """One child for everyone, instead of one for each person. It cannot ask a person for input."""
    roots: bool = False
    """Offer it the caller's roots. A file server may take them for the directories that it may use."""
    idle_seconds: float = Field(900, gt=0)
    """How long a child is kept with no call and no open stream."""

    def __repr__(self) -> str:
        return f"Program({self.command[0]})"  # the rest may hold secrets

    __str__ = __repr__


Upstream = Annotated[
    Annotated[HttpUrl, AfterValidator(_no_password), Tag("[url]")] | Annotated[Program, Tag("[program]")],
    Discriminator(lambda value: "[program]" if isinstance(value, dict | Program) else "[url]"),
]


class Endpoint(Section):
    """Several routes behind one URL, `/<name>/mcp`, which is one audience. Tools are `<route>_<tool>`."""

    routes: list[str] = Field(min_length=1)
    """In the order of their lists. Each keeps its own policy."""
    legacy: bool = False
    """Also serve callers of revisions 2025-03-26 to 2025-11-25."""
    audiences: Names = []
    """Token audiences to accept beside the endpoint's resource URI."""
    scopes: Names = []
    """Scopes that clients are told to ask for."""
    authorization_servers: list[HttpsUrl] = []
    """Where clients are told to sign in, if that is not their tokens' `iss`. Absent: the issuers."""
    list_seconds: float = Field(10, gt=0)
    """How long a list waits for a server, before it goes on without it."""


class Route(Section):
    """One MCP server, served at `/<name>/mcp`."""

    upstream: Upstream
    """The server's URL, or the program to start. It may speak any revision."""
    legacy: bool = False
    """Also serve callers of revisions 2025-03-26 to 2025-11-25."""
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
    headers: dict[HeaderName, Annotated[Text, one_line()]] = {}
    """Added to each request to the server."""
    pass_headers: list[Annotated[HeaderName, AfterValidator(_no_credential)]] = []
    """Taken from the caller's request, inspected as arguments are, and passed on."""
    scrub: list[SecretStr] = []
    """Values to take out of whatever the server sends. Those that `${…}` gave it are added by themselves."""
    tls: ClientTls | None = None
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @model_validator(mode="after")
    def _fits_its_transport(self, info: ValidationInfo) -> Self:
        given = list(self.headers.values())
        if isinstance(program := self.upstream, Program):
            if self.headers or self.pass_headers or self.tls or (self.credential and not self.connects):
                raise ValueError("a program takes no headers, tls or credential; give it `env` instead")
            if program.shared and (self.connects or program.roots):
                raise ValueError("a shared child takes no person's key or roots; remove `shared`")
            given = [*program.command, *program.env.values()]
        if isinstance(self.credential, ConnectCredential) and isinstance(program, Program) != bool(
            self.credential.key_env
        ):
            raise ValueError(
                "with `connect`, a program needs `key_env`, the variable for the key; a URL takes none"
            )
        # A folder's name is no secret, and a server's paths would be useless without it.
        variables = [each for each in (info.context or {}).get("variables", ()) if not os.path.isdir(each)]  # noqa: PTH112
        self.scrub.extend(SecretStr(each) for each in variables if any(each in text for text in given))
        return self

    @property
    def address(self) -> str:
        """What names the server, without its query or arguments, which may hold a secret."""
        return self.upstream.partition("?")[0] if isinstance(self.upstream, str) else self.upstream.command[0]

    @property
    def server(self) -> object:
        """All that decides who gets a call. It may hold a secret, so only its digest is kept."""
        upstream = self.upstream
        return upstream if isinstance(upstream, str) else [upstream.command, sorted(upstream.env.items())]

    @property
    def connects(self) -> bool:
        return self.credential is not None and self.credential.type == "connect"

    @property
    def grants(self) -> list[Agent]:
        """Those of every agent."""
        return [grant for grants in self.agents.values() for _, grant in keyed_grants("", grants)]

    @property
    def granted_tools(self) -> set[str]:
        """The names and globs that any agent is granted."""
        return {tool for grant in self.grants for tool in Selection(grant.tools).included}

    @property
    def knows_person(self) -> bool:
        return self.credential is not None and self.credential.type not in ("static", "client_credentials")
