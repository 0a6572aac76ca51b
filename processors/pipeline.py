"""The stages that a configuration calls for, wired to the log, the store and the keys."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

from infra.control import ControlState
from infra.keys import Keys
from infra.log import open_log
from infra.store import open_store
from processors.runners.worker import Worker
from processors.stages.base import Context, Stage
from schemas.config import Config
from schemas.log import Entry, Log, Topic

# What `--stage` chooses from. A name also covers those that add a dot and more.
NAMES: Final = ("ledger", "rules", "deep", "guard", "alerts", "webhook")


def stages(config: Config, chosen: Collection[str]) -> dict[str, Callable[[Context], Stage]]:
    """By name, each after those whose output it reads. The name is that of its place in the log."""
    from processors.stages import deep, delivery, guard, ledger, rules
    from processors.stages.rules import sequences

    named: dict[str, Callable[[Context], Stage]] = {
        "ledger": ledger.Ledger,
        "deep": deep.DeepStage,
        "rules": rules.Rules,
        "rules.sequences": sequences.Sequences,
        "guard": guard.Guard,
        "alerts": delivery.AlertTable,
    }
    for name, sink in config.alerts.named_sinks().items():
        place = "webhook" if name == "alerts.webhook" else f"webhook.{name}"
        named[place] = partial(delivery.AlertDelivery, name)
        if sink.calls:
            named[f"{place}.calls"] = partial(delivery.CallDelivery, name)
    return {name: build for name, build in named.items() if name.partition(".")[0] in chosen}


class Pipeline:
    def __init__(self, context: Context, log: Log, chosen: Collection[str], *, patient: bool) -> None:
        self.context, self.log, self._chosen, self._patient = context, log, chosen, patient
        self.regrouped = asyncio.Event()  # a reload has added or removed a worker
        self.workers: dict[str, Worker] = {}
        self.workers = self._workers_for(context.config)

    async def reload(self, config: Config) -> None:
        """Put the configuration in force for every stage, or raise `ConfigError` and change nothing."""
        workers = self._workers_for(config)
        for worker in workers.values():
            await asyncio.to_thread(worker.stage.check, config)
        if workers != self.workers:
            self.regrouped.set()
        self.context.config, self.workers = config, workers

    def _workers_for(self, config: Config) -> dict[str, Worker]:
        return {
            name: self.workers.get(name) or Worker(name, build(self.context), self.log, patient=self._patient)
            for name, build in stages(config, self._chosen).items()
        }


@asynccontextmanager
async def open_pipeline(config: Config, chosen: Collection[str], *, patient: bool) -> AsyncIterator[Pipeline]:
    """A service is patient, and waits out outages. A command is not."""
    keys, loop = Keys(config), asyncio.get_running_loop()

    async def whole(topic: Topic) -> list[Entry]:
        return [entry async for entries in log.read(topic) for entry in entries]

    def read(topic: Topic) -> list[Entry]:
        return asyncio.run_coroutine_threadsafe(whole(topic), loop).result()

    with open_store(config) as store:
        async with open_log(config) as log, ControlState(config, keys, log) as control:
            yield Pipeline(Context(config, keys, store, control, read), log, chosen, patient=patient)
