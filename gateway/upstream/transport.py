"""What the gateway needs of any way of reaching a server."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from gateway.budget import Hold
from gateway.protocol.messages import SUBSCRIPTIONS, Frame
from gateway.protocol.mirrors import Declared
from gateway.protocol.revisions import MODERN
from gateway.upstream.credentials import NO_CREDENTIAL, Issued

QUIET_SECONDS = 15
OWN_REQUEST_SECONDS = 30
VERSION, SESSION = "mcp-protocol-version", "mcp-session-id"


class Outgoing(Struct, frozen=True):
    """A message for a server."""

    method: str  # its JSON-RPC method; GET or DELETE if it has no body
    body: bytes
    headers: Mapping[str, str]  # the protocol's own
    hold: Hold  # says whose it is, and pays for the reply while it is read
    seconds: float = OWN_REQUEST_SECONDS  # how long the whole reply may take
    idle_seconds: float = OWN_REQUEST_SECONDS
    options: Mapping[str, str] = {}  # the route's headers, and those that it passes on
    declared: Declared = {}  # the arguments that the tool wants mirrored in headers
    who: Mapping[str, str] = {}  # the caller, as an event names them
    credential: Issued = NO_CREDENTIAL

    @property
    def endless(self) -> bool:
        """Whether it is a subscription, which has no time limit once its stream has begun."""
        return self.method in SUBSCRIPTIONS

    @property
    def modern(self) -> bool:
        return self.headers.get(VERSION) == MODERN


class Reply(Protocol):
    """What a server sends back for one message. It must be closed."""

    status: int
    headers: Mapping[str, str]  # names in lower case; `VERSION` is there if the message was translated
    streamed: bool

    @property
    def arrived(self) -> bool:
        """Whether all of it can be read without waiting."""

    async def read(self) -> Frame | None:
        """The body, or the next event; `QUIET` after a long silence; None at the end."""

    def close(self, answered: bool) -> None:
        """Unless the message was `answered`, this cancels it."""


class Transport(Protocol):
    """Every method, and every method of a reply, raises an UpstreamFault when the server fails."""

    converses: bool  # it is known to keep a conversation for each modern caller

    async def send(self, outgoing: Outgoing) -> Reply: ...

    def close(self) -> None:
        """Lets go of what is idle, and of the rest when it has become so."""
