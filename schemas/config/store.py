"""Settings of the store and of the evidence in it."""

from pydantic import SecretStr

from schemas.config.base import Section


class ClickHouse(Section):
    """A ClickHouse server as the store."""

    url: SecretStr
    """Its HTTP interface."""


class Evidence(Section):
    """Checkpoints and retention."""
