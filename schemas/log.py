"""What the gateway and the stages need of an event log, whether it is Kafka or the journal."""

from collections.abc import AsyncIterator, Awaitable
from enum import StrEnum
from typing import NamedTuple, Protocol


class Topic(StrEnum):
    """In Kafka, each name follows the configured prefix and a dot."""

    EVENTS = "events"
    CONTROL = "control"
    CHECKPOINTS = "checkpoints"
    SECURITY_ALERTS = "alerts.security"
    PIPELINE_ALERTS = "alerts.pipeline"


class Entry(NamedTuple):
    """A value as the log holds it."""

    source: str  # one ordered sequence: a Kafka partition or a journal file
    offset: int  # from 0, without holes unless the log has lost entries
    value: bytes  # empty for a Kafka tombstone
    key: str = ""  # only Kafka keeps keys


class Outgoing(NamedTuple):
    topic: Topic
    key: str  # equal keys stay in order; events are keyed by person
    value: bytes


class Log(Protocol):
    @property
    def problem(self) -> str | None:
        """Why nothing can be recorded at the moment, or None."""

    def append(self, topic: Topic, key: str, value: bytes) -> Awaitable[None]:
        """Start the write at once. The result is ready when it is durable, or raises `Unrecordable`.

        Cancelling the wait, or never waiting, does not cancel the write.
        """

    def read(self, topic: Topic, *, follow: bool = False) -> AsyncIterator[list[Entry]]:
        """Batches from the topic's beginning to its present end or, with `follow`, for ever."""
