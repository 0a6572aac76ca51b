"""Settings of alerts and of the rules that raise them."""

from schemas.config.base import Section


class Alerts(Section):
    """Where alerts go, and what they may do."""
