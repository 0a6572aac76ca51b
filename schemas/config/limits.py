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
    header_bytes: int = Field(64 * 1024, gt=0)
    """All of a request's headers together."""
    findings: int = Field(250_000, gt=0)
    """Findings in one message."""
    open_calls: int = Field(10_000, gt=0)
    """Calls and streams in progress, in each worker."""
    body_seconds: float = Field(60, gt=0)
    """How long a caller may take to send its request."""
    event_bytes: int = Field(DEFAULT_EVENT_BYTES, ge=DEFAULT_EVENT_BYTES // 2, le=900_000)
    """A recorded event. A longer payload is inspected and relayed whole, and stored cut."""
