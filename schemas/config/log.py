"""Settings of the event log."""

from schemas.config.base import Section


class Kafka(Section):
    """Apache Kafka as the event log."""

    bootstrap: str
    """Brokers as HOST:PORT, separated by commas."""
    prefix: str = "customs"
    """The first part of each topic's name."""
