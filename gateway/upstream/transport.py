"""What the gateway needs of any way of reaching a server."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from gateway.budget import Hold
from gateway.protocol.messages import Frame


class Outgoing(Struct, frozen=True):
    """A message for a server."""

    method: str  # its JSON-RPC method; GET or DELETE if it has no body
    body: bytes
    headers: Mapping[str, str]
    seconds: float  # how long the whole reply may take
    hold: Hold  # which pays for the reply while it is read
    endless: bool = False  # a subscription: once its stream has begun, it has no time limit


class Reply(Protocol):
    """What a server sends back for one message. It must be closed."""

    status: int
    headers: Mapping[str, str]  # names in lower case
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

    async def send(self, outgoing: Outgoing) -> Reply: ...

    def close(self) -> None:
        """Lets go of what is idle. Replies that are open go on."""
