"""Bounds on what one message, or all callers together, may cost."""

from pydantic import Field

from schemas.config.base import Section
from schemas.events import DEFAULT_EVENT_BYTES

MIB = 1024 * 1024


class Limits(Section):
    """Past a limit, the caller gets a refusal that names it, and the call gets an audit row."""

    body_bytes: int = Field(32 * MIB, gt=0)
    """A request, a reply or one stream event, after decompression."""
    depth: int = Field(128, gt=0, le=250)
    """Levels of nesting in a request."""
    values: int = Field(2_000_000, gt=0)
    """JSON values in one message. Text inside a string does not count."""
    header_bytes: int = Field(64 * 1024, gt=0)
    """All of a request's headers together."""
    findings: int = Field(250_000, gt=0)
    """Findings in one message."""
    open_calls: int = Field(10_000, gt=0)
    """Calls and streams in progress, in each worker."""
    children: int = Field(200, gt=0)
    """stdio servers that are running, in each worker."""
    buffer_bytes: int = Field(128 * MIB, gt=0)
    """Messages in flight in a worker; a quarter for one person, half for one route. Past it, they wait."""
    stream_events: int = Field(10_000, gt=0)
    """Events that a server may send on one stream at once. After that, a tenth as many each second."""
    report_bytes: int = Field(8 * MIB, gt=0)
    """One report of spans or of a launch, after decompression."""
    body_seconds: float = Field(60, gt=0)
    """How long a caller may take to send or to read a message, and a message may wait for room."""
    drain_seconds: float = Field(20, ge=0)
    """How long calls in progress may take to finish when the gateway is told to stop."""
    event_bytes: int = Field(DEFAULT_EVENT_BYTES, ge=DEFAULT_EVENT_BYTES // 2, le=900_000)
    """A recorded event. A longer payload is inspected and relayed whole, and stored cut."""
