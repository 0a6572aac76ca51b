"""Kafka as the event log, with a journal that takes over while Kafka is away or slow.

Writes go either straight to Kafka or to the spool. After a failure they go to the spool, without waiting on
Kafka, until the spool has drained: so equal keys stay in order. Spools of departed processes are drained too.
"""

import asyncio
import logging
import zlib
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing, closing, suppress
from hashlib import sha256
from pathlib import Path
from typing import Final, Self

import orjson

from infra import metrics
from infra.files import try_lock, write_private
from infra.log import kafka, salvage, topics
from infra.log.commit import MAX_VALUE_BYTES, GroupCommit, JournalWriter
from infra.log.journal import DISK_ERRORS, Journal, process_journals
from infra.log.kafka_internals import Cluster
from infra.tasks import pause, run_together
from schemas import events
from schemas.alerts import pipeline_alert
from schemas.config.log import Kafka
from schemas.errors import CustomsError, Unrecordable
from schemas.log import Entry, Outgoing, Topic

logger = logging.getLogger(__name__)

SEND_SECONDS: Final = 1.5
START_SECONDS: Final = 1
RETRY_SECONDS: Final = 0.5
SWEEP_SECONDS: Final = 2
CHECK_TOPICS_SECONDS: Final = 60
LAST_DRAIN_SECONDS: Final = 3
# Callers wait while the spool's last entries are sent, so that it can be emptied under load.
HANDOVER_ENTRIES: Final = 512
DRAIN_BYTES: Final = 1024 * 1024


def _checksum(topic: str, key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{topic} {key}".encode()))


def _pack(message: Outgoing) -> bytes:
    topic, key = message.topic, message.key.encode(errors="replace").decode()
    return orjson.dumps([topic, key, _checksum(topic, key, message.value)]) + b"\n" + message.value


def _unpack(entry: Entry, path: Path) -> list[Outgoing]:
    """The entry's message. One that is damaged is set aside, and an event and an alert take its place."""
    address, _, value = entry.value.partition(b"\n")
    with suppress(ValueError, TypeError):
        topic, key, *checksum = orjson.loads(address)  # the first release wrote no checksum
        if checksum in ([], [_checksum(topic, key, value)]) and isinstance(key, str):
            return [Outgoing(Topic(topic), key, value)]
    digest = sha256(entry.value).hexdigest()
    write_private(kept := salvage.folder_for(path) / f"{digest[:16]}.entry", entry.value)
    message = f"Entry {entry.offset} of {path} is damaged, and was set aside as {kept}."
    logger.error("%s", message)
    detail = {"sha256": digest, "size": len(entry.value)}
    record = events.new_record("damage", {"rule": "spool.damaged", "reason": message, "detail": detail})
    alert = pipeline_alert("spool.damaged", "A spooled event was damaged", message, digest)
    return [Outgoing(Topic.EVENTS, "", events.encode(record)), alert]


class SpooledLog:
    def __init__(self, settings: Kafka, folder: Path) -> None:
        kafka.client_options(settings)  # a mistake in `tls` is reported now
        self._settings, self._folder = settings, folder
        self._loop = asyncio.get_running_loop()
        self._reported: set[str] = set()
        self._spool = JournalWriter(folder, self._report)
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

    def _report(self, alert: Outgoing) -> None:
        self._loop.call_soon_threadsafe(self.append, *alert)

    async def _check_topics(self) -> None:
        """Alerts once for each unsafe setting. A command that ends quickly does not get this far."""
        await asyncio.sleep(SWEEP_SECONDS)
        while True:
            with suppress(*kafka.KAFKA_ERRORS):  # the writes find an outage
                async with kafka.administering(self._settings) as admin:
                    unsafe, unchecked = await topics.check(admin, self._settings)
                for text in sorted({*unsafe, *unchecked} - self._reported):
                    logger.warning("%s", text)
                    self._reported.add(text)
                    if text in unsafe:
                        self._report(
                            pipeline_alert("topic.unsafe", "A Kafka topic could lose data", text, text)
                        )
            await pause(CHECK_TOPICS_SECONDS)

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
                    await run_together(self._serve(cluster), self._check_topics())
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
                await cluster.send([message for entry in entries for message in _unpack(entry, path)])
            self._sent[path] = entries[-1].offset + 1

    def _next(self, path: Path, leave: int) -> list[Entry]:
        sent = self._sent.get(path, 0)
        try:
            with closing(Journal(path, self._report, create=False)) as journal:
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
        with closing(Journal(self._spool.path, self._report, create=False)) as journal:
            return len(journal.span())
