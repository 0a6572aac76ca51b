"""The journal as the event log.

Each process writes events to a file of its own, so that none waits for another's commit. Each of the other
topics is one file that all processes share.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Final, Self

from infra.log.commit import JournalWriter
from infra.log.journal import DISK_ERRORS, PROCESS_JOURNALS, Journal
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing, Topic

POLL_SECONDS: Final = 0.25


def report(folder: Path, alert: Outgoing) -> None:
    """Publishes an alert about a journal, from whichever thread or process found the fault."""
    with closing(Journal(folder / f"{alert.topic}.db")) as journal:
        journal.append([alert.value])


class Journals:
    """The files of one topic, including those that appear later. Every method blocks."""

    def __init__(self, folder: Path, topic: Topic) -> None:
        self._folder, self._topic = folder, topic
        self._open: dict[Path, Journal] = {}
        self._lock = threading.Lock()

    def all(self) -> list[Journal]:
        found = list(
            self._folder.glob(PROCESS_JOURNALS if self._topic is Topic.EVENTS else f"{self._topic}.db")
        )
        with self._lock:
            for path in set(found) - self._open.keys():
                self._open[path] = Journal(path, partial(report, self._folder), create=False)
            return [self._open[path] for path in sorted(self._open)]

    def ends(self) -> dict[str, int]:
        return {journal.source: journal.span().stop for journal in self.all()}

    def read(self, positions: Mapping[str, int]) -> list[Entry]:
        """The next entries of every file."""
        return [entry for journal in self.all() for entry in journal.read(positions.get(journal.source, 0))]

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()


def positions_after(entries: Iterable[Entry]) -> dict[str, int]:
    return {entry.source: entry.offset + 1 for entry in entries}


def reached(positions: Mapping[str, int], ends: Mapping[str, int]) -> bool:
    return all(positions.get(source, 0) >= end for source, end in ends.items())


class EmbeddedLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events = JournalWriter(folder, partial(report, folder))
        self._writers = {Topic.EVENTS: self._events}

    async def __aenter__(self) -> Self:
        await self._events.opened.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(writer.close() for writer in self._writers.values()))

    @property
    def problem(self) -> str | None:
        return self._events.problem

    def append(self, topic: Topic, key: str, value: bytes) -> Awaitable[None]:
        if (writer := self._writers.get(topic)) is None:
            writer = self._writers[topic] = JournalWriter(self._folder, partial(report, self._folder), topic)
        return writer.submit(value, len(key) + len(value))

    def read(self, topic: Topic, *, follow: bool = False) -> AsyncIterator[list[Entry]]:
        return read_journals(self._folder, topic, follow=follow)


async def read_journals(folder: Path, topic: Topic, *, follow: bool = False) -> AsyncIterator[list[Entry]]:
    positions: dict[str, int] = {}
    try:
        with closing(Journals(folder, topic)) as journals:
            ends = await asyncio.to_thread(journals.ends)
            while follow or not reached(positions, ends):
                if entries := await asyncio.to_thread(journals.read, positions):
                    positions |= positions_after(entries)
                    yield entries
                elif follow:
                    await asyncio.sleep(POLL_SECONDS)
                else:
                    return
    except DISK_ERRORS as error:
        raise CustomsError(f"the journal in {folder} cannot be read: {error}") from None
