"""Kafka as the event log, with a journal that takes over while Kafka is away or slow.

Writes go either straight to Kafka or to the spool. After a failure they go to the spool, without waiting on
Kafka, until the spool has drained: so equal keys stay in order. Spools of departed processes are drained too.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Final, Self

import orjson

from infra import metrics
from infra.files import try_lock
from infra.log import kafka
from infra.log.commit import MAX_VALUE_BYTES, GroupCommit, JournalWriter
from infra.log.journal import DISK_ERRORS, Journal, process_journals
from infra.log.kafka_internals import Cluster
from infra.tasks import pause
from schemas.config.log import Kafka
from schemas.errors import CustomsError, Unrecordable
from schemas.log import Entry, Outgoing, Topic

logger = logging.getLogger(__name__)

SEND_SECONDS: Final = 1.5
START_SECONDS: Final = 1
RETRY_SECONDS: Final = 0.5
SWEEP_SECONDS: Final = 2
LAST_DRAIN_SECONDS: Final = 3
# Callers wait while the spool's last entries are sent, so that it can be emptied under load.
HANDOVER_ENTRIES: Final = 512
DRAIN_BYTES: Final = 1024 * 1024


def _pack(message: Outgoing) -> bytes:
    address = orjson.dumps([message.topic, message.key.encode(errors="replace").decode()])
    return address + b"\n" + message.value


def _unpack(entry: Entry) -> Outgoing:
    address, _, value = entry.value.partition(b"\n")
    topic, key = orjson.loads(address)
    return Outgoing(Topic(topic), key, value)


class SpooledLog:
    def __init__(self, settings: Kafka, folder: Path) -> None:
        kafka.client_options(settings)  # a mistake in `tls` is reported now
        self._settings, self._folder = settings, folder
        self._spool = JournalWriter(folder)
        self._direct: Cluster | None = None  # None while writes go to the spool
        self._outage: str | None = None
        self._sent: dict[Path, int] = {}  # kept in memory too, since a full disk cannot be trimmed
        self._turn = asyncio.Lock()
        self._lost = asyncio.Event()
        self._settled = asyncio.Event()  # the latest attempt to connect and drain is over
        self._batches: asyncio.Queue[list[Outgoing]] = asyncio.Queue()
        self._commit = GroupCommit(self._batches.put_nowait)

    async def __aenter__(self) -> Self:
        await self._spool.opened.wait()
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._stay_connected())]
        await self._settle(START_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._commit.close()
        await self._settle(LAST_DRAIN_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._spool.close()

    async def _settle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), seconds)

    @property
    def problem(self) -> str | None:
        if self._direct is None and (problem := self._spool.problem):
            return f"Kafka is away, and {problem}"
        return self._commit.problem

    def append(self, topic: Topic, key: str, value: bytes) -> Awaitable[None]:
        return self._commit.submit(Outgoing(topic, key, value), len(key) + len(value))

    async def read(self, topic: Topic, *, follow: bool = False) -> AsyncIterator[list[Entry]]:
        await self._settle(kafka.REQUEST_SECONDS)  # the topic exists, and holds what was spooled
        try:
            async with aclosing(kafka.read(self._settings, topic, follow=follow)) as batches:
                async for entries in batches:
                    yield entries
        except kafka.KAFKA_ERRORS as error:
            raise CustomsError(kafka.explain(self._settings, error)) from None

    async def _write(self) -> None:
        while True:
            batch = await self._batches.get()
            async with self._turn:
                problem = None if await self._send(batch) else await self._keep(batch)
            self._commit.finish(problem)

    async def _send(self, batch: list[Outgoing]) -> bool:
        if self._direct is None:
            return False
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._direct.send(batch)
        except Exception as error:  # whatever went wrong, the spool can still take the batch
            self._lose(error)
            self._lost.set()
            return False
        return True

    async def _keep(self, batch: list[Outgoing]) -> str | None:
        try:
            for done in [self._spool.submit(_pack(m), min(len(m.value), MAX_VALUE_BYTES)) for m in batch]:
                await done
        except Unrecordable as error:
            return f"Kafka is away, and {error}"
        return None

    def _lose(self, error: Exception) -> None:
        outage = kafka.explain(self._settings, error)
        if outage != self._outage:
            logger.warning("%s. Writing to the spool until it is back", outage)
        self._direct, self._outage = None, outage
        metrics.KAFKA_AWAY.set((), 1)

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with kafka.connected(self._settings) as cluster:
                    await self._serve(cluster)
            except Exception as error:
                self._lose(error)
            self._settled.set()
            with suppress(*DISK_ERRORS, CustomsError):
                metrics.SPOOLED.set((), await asyncio.to_thread(self._depth))
            await pause(RETRY_SECONDS)

    async def _serve(self, cluster: Cluster) -> None:
        """Returns when a direct write fails."""
        try:
            self._settled.clear()
            await self._sweep(cluster)
            await self._drain(cluster, self._spool.path, leave=HANDOVER_ENTRIES)
            async with self._turn, asyncio.timeout(SEND_SECONDS):
                await self._drain(cluster, self._spool.path)
                self._direct = cluster
            if self._outage:
                logger.info("Kafka is back, and the spool is empty")
            self._outage = None
            metrics.KAFKA_AWAY.set((), 0)
            metrics.SPOOLED.set((), 0)
            self._settled.set()
            while self._direct:
                await self._sweep(cluster)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._lost.wait(), SWEEP_SECONDS)
                self._lost.clear()
        finally:
            self._direct = None

    async def _sweep(self, cluster: Cluster) -> None:
        for path in process_journals(self._folder):
            try:
                lock = try_lock(path.with_suffix(".lock"))
            except OSError:
                continue
            if lock:
                with lock:
                    await self._drain(cluster, path)

    async def _drain(self, cluster: Cluster, path: Path | None, leave: int = 0) -> None:
        """Send until at most `leave` entries remain. A spool that cannot be read is left for later."""
        while path and (entries := await asyncio.to_thread(self._next, path, leave)):
            async with asyncio.timeout(kafka.REQUEST_SECONDS):
                await cluster.send([_unpack(entry) for entry in entries])
            self._sent[path] = entries[-1].offset + 1

    def _next(self, path: Path, leave: int) -> list[Entry]:
        sent = self._sent.get(path, 0)
        try:
            with closing(Journal(path)) as journal:
                with suppress(*DISK_ERRORS):
                    if journal.trim(sent):
                        while journal.trim(sent):
                            pass
                        journal.scrub()
                span = journal.span()
                return journal.read(sent, DRAIN_BYTES) if span.stop - max(sent, span.start) > leave else []
        except (*DISK_ERRORS, CustomsError) as error:
            logger.error("the spool %s cannot be read: %s", path, error)
            return []

    def _depth(self) -> int:
        if self._spool.path is None:
            return 0
        with closing(Journal(self._spool.path)) as journal:
            return len(journal.span())
