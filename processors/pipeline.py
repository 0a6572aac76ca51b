"""The stages, wired to the log, the store and the keys. Both shells run these same workers."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, Final, TypeVar

from infra.control import ControlState
from infra.keys import Keys
from infra.log import open_log
from infra.store import Store, open_store
from infra.tasks import pause
from processors.runners.worker import Plan, Worker
from processors.stages.guard import Guard
from processors.stages.ledger import Ledger
from processors.stages.rules import Rules
from processors.stages.rules.groups import Groups
from schemas import alerts
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Entry, Log, Stage, Topic

Result = TypeVar("Result")

NAMES: Final = ("ledger", "rules", "deep", "guard", "alerts", "webhook")
# Small enough that the deep tier's place is saved often, even with a slow model.
DEEP_BATCH_BYTES: Final = 2 * 1024 * 1024
# A batch costs ClickHouse as much as 1,500 further events would, so the ledger takes few and large ones.
LEDGER_GATHER_SECONDS: Final = 0.8
# Of the checkpoints in one read, only each chain's last few can be its newest.
CHECKPOINTS_WEIGHED: Final = 16
STORE_CLOSE_SECONDS: Final = 3


class Pipeline:
    """Each stage is built in its own thread, so that a slow import or model delays no other."""

    def __init__(self, config: Config, log: Log, control: ControlState, store: Store) -> None:
        self.config, self.log = config, log
        self.workers: dict[str, Worker] = {}
        self._keys, self._control, self._store = Keys(config), control, store
        self._loop = asyncio.get_running_loop()
        self._background: list[asyncio.Task[None]] = []

    def plans(self) -> list[Plan]:
        events = (Topic.EVENTS,)
        plans = [
            Plan("ledger", events, self._ledger, gather_seconds=LEDGER_GATHER_SECONDS, may_skip=False),
            Plan("rules", events, self._rules),
            Plan("deep", events, self._deep, DEEP_BATCH_BYTES),
            Plan("guard", (Topic.CONTROL,), self._guard),
            Plan("alerts", alerts.TOPICS, self._alert_sink),
        ]
        return (
            [*plans, Plan("webhook", alerts.TOPICS, self._webhook)] if self.config.alerts.webhook else plans
        )

    def close(self) -> None:
        for task in self._background:
            task.cancel()
        for worker in self.workers.values():
            worker.close()

    def _ledger(self) -> Stage:
        ledger = Ledger(self.config, self._keys, self._store, erasures=lambda: self._control.all("erasure"))

        async def learn(*, follow: bool) -> None:
            async for entries in self.log.read(Topic.CHECKPOINTS, follow=follow):
                by_chain = defaultdict(list)
                for entry in entries:
                    by_chain[entry.key].append(entry.value)
                for values in by_chain.values():
                    kept = 0
                    while values and kept < CHECKPOINTS_WEIGHED:
                        kept += ledger.keep(values.pop())

        async def follow() -> None:
            while True:
                with suppress(CustomsError):
                    await learn(follow=True)
                await pause(1)

        async def start() -> None:
            await learn(follow=False)
            self._background.append(asyncio.create_task(follow()))

        if self.config.kafka:
            self._wait_for(start())
        return ledger

    def _rules(self) -> Stage:
        return Rules(self.config.alerts, self._keys, self._store, self._control.get)

    def _deep(self) -> Stage:
        from processors.stages.deep import DeepStage

        return DeepStage(self.config, self._keys)

    def _guard(self) -> Stage:
        async def topic() -> list[Entry]:
            return [entry async for entries in self.log.read(Topic.CONTROL) for entry in entries]

        groups = Groups(self.config.alerts.group_seconds)
        return Guard(self._keys, groups, self._control.all, lambda: self._wait_for(topic()))

    def _alert_sink(self) -> Stage:
        from processors.stages.delivery import AlertSink

        return AlertSink(self._store)

    def _webhook(self) -> Stage:
        from processors.stages.delivery import WebhookSender

        assert self.config.alerts.webhook
        return WebhookSender(self.config.alerts.webhook, self._wait_for)

    def _wait_for(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """For a stage's thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


@contextmanager
def _lending_store(config: Config) -> Iterator[None]:
    """Hold the embedded engine for everyone, as soon as no other worker does. Stages use it either way."""
    done = threading.Event()

    def lend() -> None:
        while not done.is_set():
            with suppress(CustomsError, OSError), open_store(config, serve=True):  # the ledger reports these
                done.wait()
            done.wait(1)

    thread = threading.Thread(target=lend, name="store", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(STORE_CLOSE_SECONDS)


@asynccontextmanager
async def open_pipeline(config: Config, names: Collection[str], *, service: bool) -> AsyncIterator[Pipeline]:
    """A service waits out outages, and lends the embedded store to commands. A command does neither."""
    with ExitStack() as stack:
        store = stack.enter_context(open_store(config))
        if service and "ledger" in names and not config.clickhouse:
            stack.enter_context(_lending_store(config))
        async with open_log(config) as log, ControlState(config, Keys(config), log) as control:
            pipeline = Pipeline(config, log, control, store)
            plans = [plan for plan in pipeline.plans() if plan.name in names]
            pipeline.workers = {plan.name: Worker(plan, log, patient=service) for plan in plans}
            try:
                yield pipeline
            finally:
                pipeline.close()
