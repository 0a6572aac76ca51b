"""The launch policy for stdio servers."""

from schemas.config.base import Section


class Launch(Section):
    """Which stdio servers may be started."""
