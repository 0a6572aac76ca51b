"""The embedded shell: feeds each stage from the journals, and trims what all of them have finished with.

Each stage's place is in `cursors.json`. That file needs no fsync: an older place only repeats work.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Final

import orjson

from infra.log.embedded import Journals, positions_after, reached
from infra.log.journal import DISK_ERRORS, READ_BYTES, READ_ENTRIES, process_journals, source_of, try_lock
from infra.tasks import run_together
from processors.runners.worker import Worker
from schemas import alerts
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing, Topic

if TYPE_CHECKING:
    from processors.pipeline import Pipeline

logger = logging.getLogger(__name__)

VERSION: Final = 1
POLL_SECONDS: Final = 0.1
TRIM_SECONDS: Final = 1
TRIM_PAUSE_SECONDS: Final = 0.01  # lets the file's writer in between steps
# How long the deep tier may hold up a clean stop, a command, and the move to Kafka.
DEEP_AT_STOP_SECONDS: Final = 2
DEEP_IN_COMMAND_SECONDS: Final = 5
DEEP_AT_MOVE_SECONDS: Final = 120
WAIT_FOR_RUNNER_SECONDS: Final = 10

_EVENT_STAGES: Final = ("ledger", "rules", "deep")

Cursors = dict[str, dict[str, int]]  # by stage, then by source


def folder_of(config: Config) -> Path:
    return config.data_dir / "journal"


def runner_lock(config: Config) -> BinaryIO | None:
    """One process at a time feeds the stages."""
    try:
        return try_lock(folder_of(config) / "runner.lock")
    except OSError as error:
        raise CustomsError(f"{error.filename}: {error.strerror}") from None


def _load_cursors(folder: Path) -> Cursors:
    with suppress(OSError, ValueError):
        stored = orjson.loads((folder / "cursors.json").read_bytes())
        if stored["v"] == VERSION:
            return dict(stored["stages"])
    return {}


class Runner:
    def __init__(self, folder: Path, workers: Mapping[str, Worker]) -> None:
        self._folder, self._workers = folder, workers
        self._cursors: Cursors = {name: {} for name in workers} | _load_cursors(folder)
        self._journals = {topic: Journals(folder, topic) for topic in Topic}
        self._unscrubbed: set[str] = set()

    def close(self) -> None:
        for journals in self._journals.values():
            journals.close()

    async def run(self) -> None:
        """Until cancelled."""
        tasks = [self._feed(worker) for worker in self._workers.values()]
        await run_together(self._keep_trimming(), *tasks)

    async def drain(self, deep_seconds: float) -> None:
        """Finish with what the journals hold now, and with what follows from it."""
        await self._drain("ledger")  # first, whatever happens afterwards
        try:
            await asyncio.wait_for(self._drain("deep"), deep_seconds)
        except Exception as error:
            cause = error if isinstance(error, CustomsError) else type(error).__name__
            logger.info("the deep tier has not read everything yet: %s", cause)
        for name in filter(self._workers.__contains__, ("rules", "ledger", "guard", "alerts")):
            await self._drain(name)
            await self._workers[name].finish()
        with suppress(*DISK_ERRORS):
            await asyncio.to_thread(self._trim, scrub=True)

    async def _drain(self, name: str) -> None:
        worker = self._workers[name]
        # The deep tier appends to the journal that it reads. Once more takes it past its own events.
        for _ in range(2):
            ends = await asyncio.to_thread(self._ends, worker)
            while not reached(self._cursors[name], ends) and await self._step(worker):
                pass

    async def _feed(self, worker: Worker) -> None:
        gather = worker.plan.gather_seconds
        while True:
            began = time.monotonic()
            try:
                entries = await self._step(worker)
            except DISK_ERRORS as error:
                worker.report_outage(f"the journal in {self._folder} cannot be read: {error}")
                entries = []
            if not entries:
                await asyncio.sleep(POLL_SECONDS if worker.name in ("ledger", "rules") else gather)
            elif len(entries) < READ_ENTRIES and sum(len(entry.value) for entry in entries) < READ_BYTES // 2:
                await asyncio.sleep(began + gather - time.monotonic())

    async def _step(self, worker: Worker) -> list[Entry]:
        """Process what is next."""
        positions = self._cursors[worker.name]
        ends, entries = await asyncio.to_thread(self._look, worker)
        worker.report_lag(sum(max(0, end - positions.get(source, 0)) for source, end in ends.items()))
        worker.caught_up = frozenset(
            source for source, end in ends.items() if positions.get(source, 0) >= end
        )
        for batch in worker.batches(entries):
            await worker.process(batch)
            positions |= positions_after(batch)
            self._save()
        return entries

    def _ends(self, worker: Worker) -> dict[str, int]:
        return {
            source: end
            for topic in worker.plan.topics
            for source, end in self._journals[topic].ends().items()
        }

    def _look(self, worker: Worker) -> tuple[dict[str, int], list[Entry]]:
        positions, ends = self._cursors[worker.name], self._ends(worker)
        for source, end in ends.items():
            if positions.get(source, 0) > end:  # an older copy of the file was put back
                positions[source] = 0
        topics = () if reached(positions, ends) else worker.plan.topics
        return ends, [entry for topic in topics for entry in self._journals[topic].read(positions)]

    def _save(self) -> None:
        draft = self._folder / "cursors.draft"
        with suppress(OSError):  # on a full disk the stages must go on, so that trimming can
            draft.write_bytes(orjson.dumps({"v": VERSION, "stages": self._cursors}))
            draft.replace(self._folder / "cursors.json")

    async def _keep_trimming(self) -> None:
        while True:
            await asyncio.sleep(TRIM_SECONDS)
            with suppress(*DISK_ERRORS, CustomsError):  # the stages report a journal that is unwell
                await asyncio.to_thread(self._trim)

    def _trim(self, *, scrub: bool = False) -> None:
        old = time.time() - alerts.RETENTION_DAYS * 86_400
        plans = [(Topic.EVENTS, _EVENT_STAGES, float("inf")), *((t, ("alerts",), old) for t in alerts.TOPICS)]
        for topic, readers, written_before in plans:
            for journal in self._journals[topic].all():
                done = min(self._cursors.get(name, {}).get(journal.source, 0) for name in readers)
                quiet = True
                while journal.trim(done, written_before=written_before):
                    self._unscrubbed.add(journal.source)
                    quiet = False
                    time.sleep(TRIM_PAUSE_SECONDS)
                # Under load, the write-ahead log is overwritten soon enough without this.
                if journal.source in self._unscrubbed and (quiet or scrub) and journal.scrub():
                    self._unscrubbed.discard(journal.source)


def catch_up(config: Config, awaited: Collection[str] = ("ledger", "rules")) -> None:
    """Have the store hold what the journals hold now, whether or not the processors run. Call it first.

    Does nothing with Kafka. Running processors get a bounded time for the awaited stages; otherwise all
    the stages run here.
    """
    folder = folder_of(config)
    if config.kafka or not process_journals(folder):
        return
    try:
        with closing(Journals(folder, Topic.EVENTS)) as journals:
            ends = {journal.source: span.stop for journal in journals.all() if (span := journal.span())}
    except DISK_ERRORS as error:
        raise CustomsError(f"the journal in {folder} cannot be read: {error}") from None
    deadline = time.monotonic() + WAIT_FOR_RUNNER_SECONDS
    while ends:
        if lock := runner_lock(config):
            with lock:
                asyncio.run(_catch_up(config))
            return
        cursors = _load_cursors(folder)
        if all(reached(cursors.get(name, {}), ends) for name in awaited):
            return
        if time.monotonic() > deadline:
            logger.warning("the processors are behind, so the latest calls are missing")
            return
        time.sleep(POLL_SECONDS / 2)


async def _catch_up(config: Config) -> None:
    from processors.pipeline import NAMES, open_pipeline

    async with open_pipeline(config, NAMES, service=False) as pipeline:
        with closing(Runner(folder_of(config), pipeline.workers)) as runner:
            await runner.drain(DEEP_IN_COMMAND_SECONDS)


async def retire(pipeline: "Pipeline") -> None:
    """With Kafka as the log: finish with the journals from before it, close their chains, remove them."""
    folder = folder_of(pipeline.config)
    workers = {name: worker for name, worker in pipeline.workers.items() if name in _EVENT_STAGES}
    if not (paths := process_journals(folder)) or len(workers) < len(_EVENT_STAGES):
        return
    with ExitStack() as stack:
        locks = [runner_lock(pipeline.config), *(try_lock(path.with_suffix(".lock")) for path in paths)]
        held = [stack.enter_context(lock) for lock in locks if lock]
        if len(held) < len(locks):
            logger.warning("a process still uses %s. Once it has stopped, restart the processors", folder)
            return
        with closing(Runner(folder, workers)) as runner:
            await runner.drain(DEEP_AT_MOVE_SECONDS)
        for source in map(source_of, paths):
            await workers["ledger"].call(methodcaller("close", source))
        for topic in alerts.TOPICS:
            with closing(Journals(folder, topic)) as journals:
                positions: dict[str, int] = {}
                while entries := journals.read(positions):
                    await workers["ledger"].publish([Outgoing(topic, "", entry.value) for entry in entries])
                    positions |= positions_after(entries)
        shutil.rmtree(folder)
    logger.info("the journal's chains are closed; Kafka is now the log")
