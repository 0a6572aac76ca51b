"""The launch policy for stdio servers."""

from pydantic import Field

from schemas.config.base import ClientTls, HttpsUrl, Section
from schemas.config.policy import Names


class StdioServer(Section):
    """One way in which one program may be started."""

    command: str = Field(min_length=1)
    """The program's path. Links are resolved, here and in the command that is launched."""
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """The digest that the program's file must have."""
    users: Names = []
    """Operating-system users, as names or globs. Absent: none."""
    args: Names = []
    """One glob for each argument. Absent: no arguments."""
    env: Names = []
    """The environment variables that it gets, as names or globs. Absent: none."""


class Launch(Section):
    """Which stdio servers may be started."""

    servers: dict[str, StdioServer] = {}
    """By a name of your choice."""
    gateway: HttpsUrl | None = None
    """Record launches through the gateway at this public URL, with the token in `CUSTOMS_TOKEN`."""
    tls: ClientTls | None = None
