"""What the gateway needs of the side that a request comes from: HTTP, or an endpoint that asks a route."""

from collections.abc import Callable, Mapping
from typing import Protocol

from gateway.budget import Hold
from gateway.protocol.messages import EVENT_STREAM
from gateway.refusal import Refusal

STREAM_HEADERS = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Client(Protocol):
    """The caller's side of one request. A caller that leaves cancels the task."""

    method: str
    headers: Mapping[str, str]  # names in lower case
    hold: Hold  # pays for the messages that the call holds
    handed_on: bool  # by another worker
    streaming: bool  # the response has begun, so the answer can only be its last event

    async def read(self, certain: Callable[[], Refusal | None], limit_name: str = "body_bytes") -> bytes:
        """The body. If a refusal is `certain`, only a small one; past that, the refusal is raised."""

    def check(self) -> None:
        """Raises if the headers are not acceptable."""

    async def stream(self, headers: Mapping[str, str], data: bytes) -> None:
        """Sends part of an event stream, and waits while the caller is slow to read it."""
