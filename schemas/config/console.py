"""Settings of the web console."""

from schemas.config.base import Section


class Console(Section):
    """Who may sign in to the console."""
