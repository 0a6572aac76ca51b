"""The embedded runner: feeds each stage from the journals, and trims what all of them have finished with.

Each stage's place is in `cursors.json`. That file needs no fsync: an older place only repeats work.
"""

import asyncio
import itertools
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Final

import orjson

from infra.files import try_lock
from infra.log.embedded import Journals, positions_after, reached, read_journals
from infra.log.journal import DISK_ERRORS, READ_BYTES, READ_ENTRIES, process_journals, source_of
from infra.tasks import run_together
from processors.pipeline import NAMES, Pipeline, open_pipeline
from processors.runners.worker import Worker
from processors.stages.base import batches
from schemas import alerts
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing, Topic

logger = logging.getLogger(__name__)

VERSION: Final = 1
POLL_SECONDS: Final = 0.1
TRIM_SECONDS: Final = 1
TRUST_CLOCK_SECONDS: Final = 3600
TRIM_PAUSE_SECONDS: Final = 0.01  # lets the file's writer in between steps
# How long a stage that may lag can hold up a clean stop, a command, and the move to Kafka.
LAG_AT_STOP_SECONDS: Final = 1
LAG_IN_COMMAND_SECONDS: Final = 5
LAG_AT_MOVE_SECONDS: Final = 120
WAIT_FOR_RUNNER_SECONDS: Final = 10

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
            return defaultdict(dict, stored["stages"])
    return defaultdict(dict)


class JournalRunner:
    def __init__(
        self, config: Config, lag_seconds: float = LAG_AT_STOP_SECONDS, *, send: bool = True
    ) -> None:
        """Without `send`, `drain` leaves the stages that send anything out, and keeps their entries."""
        self._send = send
        self._config, self._folder, self._lag_seconds = config, folder_of(config), lag_seconds
        self._cursors = _load_cursors(self._folder)
        self._journals = {topic: Journals(self._folder, topic) for topic in Topic}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unscrubbed: set[str] = set()
        self._lock: BinaryIO | None = None
        self._started, self._started_monotonic = time.time(), time.monotonic()

    def close(self) -> None:
        for journals in self._journals.values():
            journals.close()
        if self._lock:
            self._lock.close()

    async def run(self, workers: Collection[Worker]) -> None:
        await run_together(self._keep_house(workers), *map(self._feed, workers))

    async def drain(self, workers: Collection[Worker]) -> None:
        essential = [worker for worker in workers if not worker.stage.may_lag]
        for worker in essential:
            await self._drain(worker)
        lagging = [
            each for each in workers if each.stage.may_lag and (self._send or not each.stage.sends_out)
        ]
        await asyncio.gather(*map(self._drain_briefly, lagging))
        for worker in essential:  # what the later stages wrote for the earlier ones
            await self._drain(worker)
        with suppress(*DISK_ERRORS):
            await asyncio.to_thread(self._trim, workers, scrub=True)

    async def _drain_briefly(self, worker: Worker) -> None:
        try:
            await asyncio.wait_for(self._drain(worker), self._lag_seconds)
        except (CustomsError, TimeoutError) as error:
            logger.info("the %s stage has not read everything yet. %s", worker.name, error)

    async def _drain(self, worker: Worker) -> None:
        # A stage may append to the journal that it reads. Once more takes it past its own events.
        for _ in range(2):
            ends = await asyncio.to_thread(self._ends, worker)
            while not reached(self._cursors[worker.name], ends) and await self._step(worker):
                pass
            await worker.call(worker.stage.finish)

    async def _feed(self, worker: Worker) -> None:
        while True:
            began = time.monotonic()
            try:
                entries = await self._step(worker)
            except DISK_ERRORS as error:
                worker.report_outage(f"the journal in {self._folder} cannot be read: {error}")
                entries = []
            if not entries:
                await asyncio.sleep(worker.stage.gather_seconds / 4)
            elif len(entries) < READ_ENTRIES and sum(len(entry.value) for entry in entries) < READ_BYTES // 2:
                await asyncio.sleep(began + worker.stage.gather_seconds - time.monotonic())

    async def _step(self, worker: Worker) -> list[Entry]:
        """Process what is next."""
        async with self._turns[worker.name]:
            positions = self._cursors[worker.name]
            ends, entries = await asyncio.to_thread(self._look, worker, positions)
            lags = {source: end - positions[source] for source, end in ends.items()}
            worker.report_lag(sum(lags.values()))
            worker.stage.caught_up = frozenset(source for source, lag in lags.items() if not lag)
            for batch in batches(entries, worker.stage.batch_bytes):
                await worker.process(batch)
                positions |= positions_after(batch)
                self._save()
            if not entries and any(lags.values()):  # all that was left is a hole
                positions |= ends
        return entries

    def _ends(self, worker: Worker) -> dict[str, int]:
        return dict(pair for topic in worker.stage.topics for pair in self._journals[topic].ends().items())

    def _look(self, worker: Worker, positions: dict[str, int]) -> tuple[dict[str, int], list[Entry]]:
        ends = {}
        for journal in (each for topic in worker.stage.topics for each in self._journals[topic].all()):
            span, position = journal.span(), positions.get(journal.source, 0)
            # A place past the end means that an older copy of the file was put back.
            positions[journal.source] = position if span.start <= position <= span.stop else span.start
            ends[journal.source] = span.stop
        topics = () if reached(positions, ends) else worker.stage.topics
        return ends, [entry for topic in topics for entry in self._journals[topic].read(positions)]

    def _save(self) -> None:
        draft = self._folder / "cursors.draft"
        with suppress(OSError):  # on a full disk the stages must go on, so that trimming can
            draft.write_bytes(orjson.dumps({"v": VERSION, "stages": self._cursors}))
            draft.replace(self._folder / "cursors.json")

    async def _keep_house(self, workers: Collection[Worker]) -> None:
        while True:
            await asyncio.sleep(TRIM_SECONDS)
            with suppress(*DISK_ERRORS, CustomsError):  # the stages report a journal that is unwell
                self._lock = runner_lock(self._config) or self._lock  # in case its file was deleted
                await asyncio.to_thread(self._trim, workers)

    def _trim(self, workers: Collection[Worker], *, scrub: bool = False) -> None:
        # Alerts age by the time since the start, so a clock that is wrong for a while removes none.
        running = time.monotonic() - self._started_monotonic
        now = min(time.time(), self._started + running) if running > TRUST_CLOCK_SECONDS else 0
        old = now - alerts.RETENTION_DAYS * 86_400
        for topic, written_before in {
            Topic.EVENTS: float("inf"),
            **dict.fromkeys(alerts.TOPICS, old),
        }.items():
            cursors = [self._cursors[worker.name] for worker in workers if topic in worker.stage.topics]
            for journal in self._journals[topic].all():
                done, quiet = min((each.get(journal.source, 0) for each in cursors), default=0), True
                while journal.trim(done, written_before=written_before):
                    self._unscrubbed.add(journal.source)
                    quiet = False
                    time.sleep(TRIM_PAUSE_SECONDS)
                # Under load, the write-ahead log is overwritten soon enough without this.
                if journal.source in self._unscrubbed and (quiet or scrub) and journal.scrub():
                    self._unscrubbed.discard(journal.source)


def catch_up(config: Config, awaited: Collection[str] = ("ledger", "rules")) -> None:
    """Have the store hold what the journals hold now, whether or not the processors run. Call it first.

    Does nothing with Kafka. Running processors get a bounded time for the awaited stages; otherwise the
    stages run here, except those that send anything out.
    """

    async def run_here() -> None:
        async with open_pipeline(config, NAMES, patient=False) as pipeline:
            with closing(JournalRunner(config, LAG_IN_COMMAND_SECONDS, send=False)) as runner:
                await runner.drain(pipeline.workers.values())

    folder = folder_of(config)
    if config.kafka:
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
                asyncio.run(run_here())
            return
        cursors = _load_cursors(folder)
        places = [name for name in {*awaited, *cursors} if name.partition(".")[0] in awaited]
        if all(reached(cursors[name], ends) for name in places):
            return
        if time.monotonic() > deadline:
            logger.warning("the processors are behind, so the latest calls are missing")
            return
        time.sleep(POLL_SECONDS / 2)


async def retire(pipeline: Pipeline) -> None:
    """With Kafka as the log: finish with the journals from before it, close their chains, remove them."""
    config = pipeline.context.config
    folder, paths = folder_of(config), process_journals(folder_of(config))
    if not paths or not {"ledger", "rules", "deep"} <= pipeline.workers.keys():
        return
    workers = [worker for worker in pipeline.workers.values() if Topic.EVENTS in worker.stage.topics]
    with ExitStack() as stack:
        locks = [runner_lock(config), *(try_lock(path.with_suffix(".lock")) for path in paths)]
        if len([stack.enter_context(lock) for lock in locks if lock]) < len(locks):
            logger.warning("a process still uses %s. Once it has stopped, restart the processors", folder)
            return
        await stack.enter_context(closing(JournalRunner(config, LAG_AT_MOVE_SECONDS))).drain(workers)
        for worker, path in itertools.product(workers, paths):
            await worker.call(partial(worker.stage.retire, source_of(path)))
        for topic in alerts.TOPICS:
            async for entries in read_journals(folder, topic):
                await workers[0].call(partial(list, [Outgoing(topic, "", entry.value) for entry in entries]))
        shutil.rmtree(folder)
    logger.info("the journal's chains are closed; Kafka is now the log")
