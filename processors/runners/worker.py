"""Runs one stage for either runner: off the event loop, with retries, publishing what it returns."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Final

from infra import metrics
from infra.tasks import in_own_thread
from processors.stages.base import Stage
from schemas import alerts
from schemas.errors import ConfigError, CustomsError, TryLater
from schemas.log import Entry, Log, Outgoing

logger = logging.getLogger(__name__)

TICK_SECONDS: Final = 1
STALL_SECONDS: Final = 60
SINK_WAIT_SECONDS: Final = 120  # before the other sinks are told
PUBLISH_AT_ONCE: Final = 256

Step = Callable[[], Sequence[Outgoing] | None]


class Worker:
    def __init__(self, name: str, stage: Stage, log: Log, *, patient: bool = True) -> None:
        """A patient worker waits out every outage. Any other raises at the first."""
        self.name, self.stage, self._log, self._patient = name, stage, log, patient
        self._clock = stage.context.clock
        self._turn = asyncio.Lock()
        self._running = threading.Lock()  # a step that was cancelled still runs to its end
        self._failure: str | None = None
        self._outage: str | None = None
        self._lag = 0
        self._advanced = self._clock.monotonic()
        self._unsent: list[Outgoing] = []

    @property
    def problem(self) -> str | None:
        stalled = self._lag and self._clock.monotonic() - self._advanced > STALL_SECONDS
        stall = f"no progress for {STALL_SECONDS} s, with {self._lag} entries waiting" if stalled else None
        return self._failure or self._outage or stall

    def report_outage(self, outage: str) -> None:
        """The runner cannot read the log. The next report of lag ends the outage."""
        if outage != self._outage:
            logger.error("the %s stage is waiting: %s", self.name, outage)
        self._outage = outage

    def report_lag(self, lag: int, *, moved: bool = False) -> None:
        """`moved`: the stage has advanced, though perhaps in another process."""
        if moved or not (lag and self._lag):
            self._advanced = self._clock.monotonic()
            metrics.STAGE_PROGRESS.set((self.name,), int(self._clock.time()))
        self._lag, self._outage = lag, None
        metrics.STAGE_LAG.set((self.name,), lag)

    async def process(self, entries: Sequence[Entry]) -> None:
        """The entries may be acknowledged when this returns."""
        await self.call(partial(self._process, entries))
        metrics.STAGE_ENTRIES.add((self.name,), len(entries))
        self.report_lag(self._lag, moved=True)

    def _process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        try:
            return self.stage.process(entries)
        except Exception as error:
            if isinstance(error, CustomsError | OSError) or not self.stage.may_skip:
                raise
            if half := len(entries) // 2:
                return [*self._process(entries[:half]), *self._process(entries[half:])]
            where = f"{entries[0].source} at {entries[0].offset}"
            logger.exception("the %s stage failed on %s, and passed over it", self.name, where)
            if self.stage.topics == alerts.TOPICS:  # an alert about an alert could feed itself
                return []
            title = f"The {self.name} stage passed over an entry"
            return [
                alerts.pipeline_alert(
                    "stage.skipped", title, f"{type(error).__name__}: {where}", title, where
                )
            ]

    async def keep_ticking(self) -> None:
        await self.call(lambda: self.stage.check(self.stage.context.config))
        while True:
            await self.call(self.stage.tick)
            await asyncio.sleep(TICK_SECONDS)

    async def call(self, step: Step) -> None:
        """What the step returns is durable on return. If this is cancelled, the next call publishes it."""
        async with self._turn:
            await self._persist(lambda: in_own_thread(self.name, partial(self._run, step)))
            await self._persist(self._publish)

    def _run(self, step: Step) -> None:
        with self._running:
            self._unsent.extend(step() or ())

    async def _publish(self) -> None:
        while messages := self._unsent[:PUBLISH_AT_ONCE]:
            for write in [self._log.append(*message) for message in messages]:
                await write
            del self._unsent[: len(messages)]
            for message in messages:
                if message.topic in alerts.TOPICS:
                    metrics.ALERTS.add((message.topic.partition(".")[2],))

    async def _persist(self, attempt: Callable[[], Awaitable[None]]) -> None:
        pauses, warn_at = self.stage.retry_seconds, self._clock.monotonic() + SINK_WAIT_SECONDS
        for seconds in itertools.chain(pauses, itertools.repeat(pauses[-1])):
            try:
                await attempt()
                break
            except Exception as error:
                if isinstance(error, ConfigError) or not self._patient:
                    raise
                ours = isinstance(error, CustomsError)  # only these are known not to quote traffic
                if (failure := str(error) if ours else type(error).__name__) != self._failure:
                    logger.error("the %s stage is waiting: %s", self.name, failure, exc_info=not ours)
                self._failure = failure
                metrics.STAGE_FAILURES.add((self.name,))
                if self.stage.sends_out and self._clock.monotonic() > warn_at:
                    title, warn_at = "A sink is not taking its messages", float("inf")
                    message = f"{failure}. They wait, and are tried again."
                    self._log.append(
                        *alerts.pipeline_alert("sink.waiting", title, message, self.name, self._clock.time())
                    )
                seconds = max(seconds, error.seconds) if isinstance(error, TryLater) else seconds
            await asyncio.sleep(seconds)
        if self._failure:
            logger.info("the %s stage has resumed", self.name)
        self._failure = None
