"""Runs one stage for either shell: in a thread of its own, with retries, publishing what it returns."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, TypeVar

from infra import metrics
from schemas import alerts
from schemas.errors import ConfigError, CustomsError
from schemas.log import Entry, Log, Outgoing, Stage, Topic

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

TICK_SECONDS: Final = 1
RETRY_SECONDS: Final = (0.25, 0.5, 1, 2)
STALL_SECONDS: Final = 60
PUBLISH_AT_ONCE: Final = 256


@dataclass(frozen=True)
class Plan:
    """A stage, and how it is to be run."""

    name: str
    topics: tuple[Topic, ...]
    build: Callable[[], Stage]  # may be slow: it is called in the stage's thread
    batch_bytes: int = 16 * 1024 * 1024
    gather_seconds: float = 0.4  # between batches, unless the stage is behind
    may_skip: bool = True  # an entry that makes the stage itself fail is passed over, with an alert


class Worker:
    def __init__(self, plan: Plan, log: Log, *, patient: bool = True) -> None:
        """A patient worker waits out every outage. Any other raises at the first."""
        self.plan, self.name, self._patient = plan, plan.name, patient
        self.caught_up: frozenset[str] = frozenset()  # this worker's sources that have no lag
        self._log = log
        self._stage: Stage | None = None
        self._turn = asyncio.Lock()
        self._failure: str | None = None
        self._outage: str | None = None
        self._lag = 0
        self._advanced = time.monotonic()
        self._unsent: list[Outgoing] = []
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # Not an executor's thread, for which the process would wait at exit however long a batch takes.
        threading.Thread(target=self._serve, name=plan.name, daemon=True).start()

    @property
    def problem(self) -> str | None:
        stalled = self._lag and time.monotonic() - self._advanced > STALL_SECONDS
        stall = f"no progress for {STALL_SECONDS} s, with {self._lag} entries waiting" if stalled else None
        return self._failure or self._outage or stall

    def report_outage(self, outage: str) -> None:
        """The shell cannot read the log. The next report of lag ends the outage."""
        if outage != self._outage:
            logger.error("the %s stage is waiting: %s", self.name, outage)
        self._outage = outage

    def report_lag(self, lag: int, *, moved: bool = False) -> None:
        """`moved`: the stage has advanced, though perhaps in another worker."""
        if moved or not (lag and self._lag):
            self._advance()
        self._lag, self._outage = lag, None
        metrics.STAGE_LAG.set((self.name,), lag)

    def _advance(self) -> None:
        self._advanced = time.monotonic()
        metrics.STAGE_PROGRESS.set((self.name,), int(time.time()))

    def batches(self, entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
        start = size = 0
        for stop, entry in enumerate(entries, 1):
            size += len(entry.value)
            if size >= self.plan.batch_bytes or stop == len(entries):
                yield entries[start:stop]
                start, size = stop, 0

    async def process(self, entries: Sequence[Entry]) -> None:
        """The entries may be acknowledged when this returns."""
        await self.call(partial(self._process, entries))
        metrics.STAGE_ENTRIES.add((self.name,), len(entries))
        self._advance()

    def _process(self, entries: Sequence[Entry], stage: Stage) -> Sequence[Outgoing]:
        try:
            return stage.process(entries)
        except Exception as error:
            if isinstance(error, CustomsError | OSError) or not self.plan.may_skip:
                raise
            if len(entries) > 1:
                half = len(entries) // 2
                return [*self._process(entries[:half], stage), *self._process(entries[half:], stage)]
            where = f"{entries[0].source} at {entries[0].offset}"
            logger.exception("the %s stage failed on %s, and passed over it", self.name, where)
            title = f"The {self.name} stage passed over an entry"
            alert = alerts.pipeline_alert(
                "stage.skipped", title, f"{type(error).__name__}: {where}", title, where
            )
            # An alert about an alert could feed itself.
            return [] if self.plan.topics == alerts.TOPICS else [alert]

    async def keep_ticking(self) -> None:
        while True:
            await self.call(self._tick)
            await asyncio.sleep(TICK_SECONDS)

    def _tick(self, stage: Stage) -> Sequence[Outgoing]:
        # The ledger vouches that a silent source had nothing more, which is true only of those without lag.
        if assign := getattr(stage, "assign", None):
            assign(self.caught_up)
        return stage.tick()

    async def finish(self) -> None:
        """Have the stage give up what it holds back, such as the counts of alerts."""
        if self._stage:
            await self.call(lambda stage: getattr(stage, "flush", lambda: self._tick(stage))())

    async def call(self, step: Callable[[Any], Sequence[Outgoing]]) -> None:
        """What the step returns is durable on return. If this is cancelled, the next call publishes it."""
        async with self._turn:
            await self._persist(lambda: self._in_thread(partial(self._step, step)))
            await self._persist(self._publish)

    async def publish(self, messages: Sequence[Outgoing]) -> None:
        await self.call(lambda _: messages)

    async def _publish(self) -> None:
        while messages := self._unsent[:PUBLISH_AT_ONCE]:
            for write in [self._log.append(*message) for message in messages]:
                await write
            del self._unsent[: len(messages)]
            for message in messages:
                if message.topic in alerts.TOPICS:
                    metrics.ALERTS.add((message.topic.partition(".")[2],))

    async def _persist(self, attempt: Callable[[], Any]) -> None:
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                await attempt()
            except Exception as error:
                if isinstance(error, ConfigError) or not self._patient:
                    raise
                self._fail(error)
                await asyncio.sleep(next(pauses, RETRY_SECONDS[-1]))
            else:
                if self._failure:
                    logger.info("the %s stage has resumed", self.name)
                self._failure = None
                return

    def _fail(self, error: Exception) -> None:
        # Only our own errors are known not to quote traffic.
        ours = isinstance(error, CustomsError)
        failure = str(error) if ours else type(error).__name__
        if failure != self._failure:
            logger.error("the %s stage is waiting: %s", self.name, failure, exc_info=not ours)
        self._failure = failure
        metrics.STAGE_FAILURES.add((self.name,))

    def _step(self, step: Callable[[Any], Sequence[Outgoing]]) -> None:
        self._stage = self._stage or self.plan.build()
        self._unsent.extend(step(self._stage))

    def _in_thread(self, job: Callable[[], Result]) -> "asyncio.Future[Result]":
        done: Future[Result] = Future()
        self._jobs.put((job, done))
        return asyncio.wrap_future(done)

    def _serve(self) -> None:
        for job, done in iter(self._jobs.get, None):
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(job())
                except Exception as error:
                    done.set_exception(error)

    def close(self) -> None:
        self._jobs.put(None)
