"""What a stage is given, and everything that a runner may ask of it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from infra.control import ControlState
from infra.keys import Keys
from infra.store import Store
from schemas.clock import Clock
from schemas.config import Config
from schemas.log import Entry, Outgoing, Topic


@dataclass
class Context:
    """Shared by a process's stages. A reload replaces `config`, so a stage reads it at each use."""

    config: Config
    keys: Keys
    store: Store
    control: ControlState
    read: Callable[[Topic], list[Entry]]  # all that a topic holds now
    clock: Clock = time

    def now(self) -> int:
        """Microseconds since the epoch."""
        return int(self.clock.time() * 1_000_000)


class Stage(ABC):
    """A step of the pipeline. Construction does no I/O; every method may block.

    Apart from `check`, methods are called one at a time, and what they return is made durable in the log.
    A `CustomsError` or an `OSError` means an outage: the same call is made again later.
    """

    topics: ClassVar[tuple[Topic, ...]] = (Topic.EVENTS,)
    batch_bytes: ClassVar[int] = 16 * 1024 * 1024
    gather_seconds: ClassVar[float] = 0.4  # between batches, unless the stage is behind
    may_skip: ClassVar[bool] = True  # an entry that makes the stage itself fail is passed over, with an alert
    may_lag: ClassVar[bool] = False  # a stop or a command waits for it only briefly
    sends_out: ClassVar[bool] = False  # a command does not run it
    retry_seconds: ClassVar[tuple[float, ...]] = (0.25, 0.5, 1, 2)  # the last is repeated

    def __init__(self, context: Context) -> None:
        self.context = context
        self.caught_up: frozenset[str] = frozenset()  # the runner's sources in which nothing waits

    def check(self, config: Config) -> None:  # noqa: B027
        """Raise `ConfigError` if the stage could not work with this. Called at the start and on a reload."""

    @abstractmethod
    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        """Any batch may be delivered again, and may mix sources, each in order."""

    def tick(self) -> Sequence[Outgoing]:
        """Called about once a second, whether or not entries arrive."""
        return ()

    def finish(self) -> Sequence[Outgoing]:
        """Give up whatever is held back, since the process may be about to end."""
        return self.tick()

    def retire(self, source: str) -> Sequence[Outgoing]:
        """The source has been processed whole, and will never grow again."""
        return ()


def batches(entries: Sequence[Entry], limit: int) -> Iterator[Sequence[Entry]]:
    """Each ends with the entry that brings it to `limit` bytes."""
    start = size = 0
    for stop, entry in enumerate(entries, 1):
        size += len(entry.value)
        if size >= limit or stop == len(entries):
            yield entries[start:stop]
            start, size = stop, 0


def by_source(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    runs: dict[str, list[Entry]] = {}
    for entry in entries:
        runs.setdefault(entry.source, []).append(entry)
    return runs
