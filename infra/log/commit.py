"""Group commit: what arrives while one batch is being written goes into the next. No timer holds one back."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Final, Generic, TypeVar

from infra.log.journal import DISK_ERRORS, Journal, Report, claim
from schemas.errors import CustomsError, Unrecordable

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

# What a stock Kafka broker accepts, less room for the framing. The journal holds to it too.
MAX_VALUE_BYTES: Final = 1_000_000
MAX_QUEUED_BYTES: Final = 128 * 1024 * 1024
STUCK_SECONDS: Final = 8
PROBE_SECONDS: Final = 0.5
CLOSE_SECONDS: Final = 15
# A commit costs as much as a whole call, so a batch waits while the event loop is still busy adding to it.
# A request takes this many turns of the loop to get from its socket to its event.
QUIET_TURNS: Final = 4
GATHER_SECONDS: Final = 0.002


class GroupCommit(Generic[Item]):
    """Hands one batch at a time to `start`, whose owner then calls `finish` on the event loop."""

    def __init__(self, start: Callable[[list[Item]], object]) -> None:
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._items: list[Item] = []
        self._bytes = 0
        self._queued: list[asyncio.Future[None]] = []
        self._writing: list[asyncio.Future[None]] = []
        self._busy = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._stuck = False
        self._closed = False

    @property
    def problem(self) -> str | None:
        if self._closed:
            return "the log is closed"
        if self._bytes > MAX_QUEUED_BYTES:
            return f"more than {MAX_QUEUED_BYTES >> 20} MB of events are waiting to be written"
        if self._stuck:
            return f"a write has not finished after {STUCK_SECONDS} s"
        return None

    def submit(self, item: Item, size: int) -> "asyncio.Future[None]":
        # A future for each caller, since one caller's cancellation would cancel a shared one for all.
        done: asyncio.Future[None] = self._loop.create_future()
        if size > MAX_VALUE_BYTES:
            _refuse(done, f"the log takes no value over {MAX_VALUE_BYTES} bytes")
        elif problem := self.problem:
            _refuse(done, problem)
        else:
            self._items.append(item)
            self._queued.append(done)
            self._bytes += size
            if not self._busy:
                self._gather()
        return done

    def _gather(self) -> None:
        self._busy = True
        self._loop.call_soon(self._flush, len(self._items), 1, time.monotonic() + GATHER_SECONDS)

    def _flush(self, count: int, quiet: int, deadline: float) -> None:
        quiet = quiet + 1 if len(self._items) == count else 0
        if quiet <= QUIET_TURNS and time.monotonic() < deadline:
            self._loop.call_soon(self._flush, len(self._items), quiet, deadline)
            return
        items, self._items, self._bytes = self._items, [], 0
        self._writing, self._queued = self._queued, []
        self._watchdog = self._loop.call_later(STUCK_SECONDS, self._stop_waiting)
        self._start(items)

    def _stop_waiting(self) -> None:
        """The callers are refused. Their events are still written, if the write ever ends."""
        self._stuck = True
        _settle([*self._writing, *self._queued], self.problem)

    def finish(self, problem: str | None) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        _settle(self._writing, problem)
        self._writing, self._busy, self._stuck = [], False, False
        if self._items:
            self._gather()

    async def close(self) -> None:
        self._closed = True
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._busy and time.monotonic() < deadline:
            await asyncio.sleep(0.005)


def _settle(waiting: "list[asyncio.Future[None]]", problem: str | None) -> None:
    for done in waiting:
        if not done.done():
            done.set_result(None) if problem is None else _refuse(done, problem)


def _refuse(done: "asyncio.Future[None]", problem: str) -> None:
    done.set_exception(Unrecordable(problem))
    done.exception()  # a caller need not wait, and asyncio would log each one that does not


class JournalWriter:
    """Appends to a journal from a thread of its own. It keeps probing an idle or a failed one."""

    def __init__(self, folder: Path, report: Report, name: str | None = None) -> None:
        """With a name, the file is shared with other processes. Without, it is this process's alone."""
        self.path = folder / f"{name}.db" if name else None
        self._folder, self._report = folder, report
        self._claim: BinaryIO | None = None
        self._journal: Journal | None = None
        self._failure: str | None = None
        self._loop = asyncio.get_running_loop()
        self._batches: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self._commit = GroupCommit(self._batches.put)
        self.submit = self._commit.submit
        self.opened = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="journal", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        return self._failure or self._commit.problem

    def _run(self) -> None:
        self._write([])
        self._loop.call_soon_threadsafe(self.opened.set)
        while True:
            try:
                batch = self._batches.get(timeout=PROBE_SECONDS)
            except queue.Empty:
                self._write([])
                continue
            if batch is None:
                break
            self._write(batch)
            self._loop.call_soon_threadsafe(self._commit.finish, self._failure)
        if self._journal:
            self._journal.close()
        if self._claim:
            self._claim.close()

    def _write(self, batch: list[bytes]) -> None:
        try:
            if self.path is None:
                self.path, self._claim = claim(self._folder)
            if self._journal is None:
                self._journal = Journal(self.path, self._report)
            if batch:
                self._journal.append(batch)
            elif self._failure:
                self._journal.probe()
            else:
                self._journal.span()  # notices a file that was deleted
        except (*DISK_ERRORS, CustomsError) as error:
            if not self._failure:
                logger.error("cannot write to the journal in %s: %s", self._folder, error)
            self._failure = f"the journal cannot be written: {getattr(error, 'strerror', None) or error}"
        else:
            if self._failure:
                logger.info("the journal in %s can be written again", self._folder)
            self._failure = None

    async def close(self) -> None:
        await self._commit.close()
        self._batches.put(None)
        await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)
