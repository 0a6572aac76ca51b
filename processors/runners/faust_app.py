"""The Faust shell: for each stage, one app with one agent, in a consumer group of its own.

Faust looks after the group, the flow and the commits. Three things are not left to it:

1. No entry is missed. Faust drops events around a rebalance, so before a partition's entries are processed
   out of sequence, whatever lies between them and the committed offset is read directly.
2. A recreated topic is read from its start. The group's name holds the topic's id.
3. Nothing halts for good. An app that crashes, or gets nothing while it has lag, is replaced.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Final

import faust
from aiokafka import TopicPartition
from faust.app import BootStrategy
from faust.transport.drivers import aiokafka as driver
from mode import CrashingSupervisor
from mode.threads import QueueServiceThread, WorkerThread

from infra.log import kafka
from infra.log.watch import Watch, watching
from infra.tasks import pause, run_together
from processors.runners.worker import Worker
from schemas.alerts import pipeline_alert
from schemas.config.log import Kafka
from schemas.log import Entry, Outgoing

logger = logging.getLogger(__name__)
# Faust's own lines quote the events that it holds. Why an app was replaced is logged here.
for _library in ("faust", "mode"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)

FETCH_PAUSE_SECONDS: Final = 0.1
FULL_FETCH_BYTES: Final = 400 * 1024  # from one partition, which may then hold more
FETCHES_HELD: Final = 32  # each of at most about 1 MB
WATCH_SECONDS: Final = 2
STARVED_SECONDS: Final = 20  # beyond the session timeout
STOP_SECONDS: Final = 5
RESTART_SECONDS: Final = 1


class _Replace(Exception):
    """The app must be replaced, for the reason given."""


class _Thread(WorkerThread):
    """Holds up no exit, and prints no traceback: the app's crash is noticed and logged."""

    def start(self) -> None:
        self.daemon = True
        super().start()

    def run(self) -> None:
        with suppress(Exception, asyncio.CancelledError):
            super().run()


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    logger = logging.getLogger("faust")
    Worker = _Thread

    def on_crash(self, *_: Any, **__: Any) -> None:
        """The default prints a traceback."""

    async def on_thread_stop(self) -> None:
        await QueueServiceThread.on_thread_stop(self)
        if self._consumer:
            await kafka.stop(self._consumer)


class _FetchConsumer(driver.Consumer):
    """Makes one Faust event of all that a fetch brings from a partition, with the last record's offset.

    Faust spends about 100 microseconds on an event, which is more than any stage but the deep tier needs.
    """

    logger = logging.getLogger("faust")
    _behind = True

    def _new_consumer_thread(self) -> Any:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        if not self._behind:
            await asyncio.sleep(FETCH_PAUSE_SECONDS)
        fetched: Any = await super()._getmany(active_partitions, timeout)
        events, size = {}, 0
        for partition, records in fetched.items():
            entries = [kafka.entry_of(record) for record in records]
            size = max(size, sum(len(entry.value) for entry in entries))
            carrier = dataclasses.replace(records[-1], key=None, value=b"", headers=[("entries", entries)])
            events[partition] = [carrier]
            # Faust would drop, or never commit, what follows a log that was cut back.
            self._read_offset[partition] = self._committed_offset[partition] = None
        self._behind = size >= FULL_FETCH_BYTES
        return events

    def _new_offset(self, tp: Any) -> int | None:
        """The agent acknowledges in order, and only once everything earlier is done."""
        acked = self._acked.pop(tp, None)
        self._acked_index.pop(tp, None)
        return acked[-1] + 1 if acked else None


class _Transport(driver.Transport):
    Consumer = _FetchConsumer


class _ConsumerOnly(BootStrategy):
    enable_kafka_producer = False  # what stages return goes through the log, which can spool
    enable_web = False


class _App(faust.App):
    logger = logging.getLogger("faust")

    BootStrategy = _ConsumerOnly

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """There are no tables."""


def _credentials(settings: Kafka) -> Any:
    context = kafka.client_options(settings)["ssl_context"]
    if sasl := settings.sasl:
        password = sasl.password.get_secret_value()
        return faust.SASLCredentials(
            username=sasl.username, password=password, mechanism=sasl.mechanism, ssl_context=context
        )
    return context and faust.SSLCredentials(context)


def _new_app(settings: Kafka, group: str) -> Any:
    return _App(
        group,
        broker=[f"kafka://{broker}" for broker in settings.bootstrap.split(",")],
        broker_credentials=_credentials(settings),
        broker_client_id="customs",
        broker_commit_interval=1,
        broker_session_timeout=settings.session_seconds,
        broker_heartbeat_interval=min(1, settings.session_seconds / 3),
        broker_rebalance_timeout=settings.session_seconds,
        broker_request_timeout=settings.session_seconds + kafka.REQUEST_SECONDS,
        broker_max_poll_records=100_000,
        consumer_metadata_max_age_ms=kafka.METADATA_SECONDS * 1000,
        agent_supervisor=CrashingSupervisor,
        key_serializer="raw",
        value_serializer="raw",
        stream_buffer_maxsize=FETCHES_HELD,
        stream_wait_empty=False,  # a stage that waits for ClickHouse must not hold up a rebalance
        stream_recovery_delay=0,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )


class _Run:
    """One app's life."""

    def __init__(self, settings: Kafka, worker: Worker, watch: Watch, topics: list[str], tag: str) -> None:
        self._settings, self._worker, self._watch = settings, worker, watch
        self._topics, self._tag = topics, tag
        self._next: dict[TopicPartition, int] = {}
        self._working = False
        self._failure: asyncio.Queue[Exception] = asyncio.Queue()
        self._app = _new_app(settings, group_name(settings, worker.name, tag))
        self._app.agent(self._app.topic(*topics), name=worker.name)(self._agent)

    async def _agent(self, stream: Any) -> AsyncIterator[None]:
        try:
            async for events in stream.noack().noack_take(
                FETCHES_HELD, within=self._worker.plan.gather_seconds
            ):
                self._working = True
                await self._process(events)
                self._working = False
                for event in events:
                    event.ack()
                yield
        except Exception as error:
            self._failure.put_nowait(error)
            await asyncio.Event().wait()  # leaving the loop would turn automatic acknowledgement back on

    async def _process(self, events: list[Any]) -> None:
        await self._partitions()
        entries: list[Entry] = []
        for event in events:
            partition, fetched = TopicPartition(*event.message.tp), event.headers["entries"]
            if (first := fetched[0].offset) != self._next.get(partition):
                await self._deliver(entries)
                entries = []
                await self._fill(partition, first)
            entries += fetched
            self._next[partition] = fetched[-1].offset + 1
        await self._deliver(entries)

    async def _fill(self, partition: TopicPartition, first: int) -> None:
        unfinished = (await self._watch.unfinished([partition]))[partition]
        if missed := range(max(unfinished.start, self._next.get(partition, 0)), first):
            async for entries in self._watch.entries(partition, missed):
                await self._deliver(entries)

    async def _deliver(self, entries: list[Entry]) -> None:
        for batch in self._worker.batches(entries):
            await self._worker.process(batch)

    async def _partitions(self) -> list[TopicPartition]:
        tag, partitions = await self._watch.describe(self._topics)
        if tag != self._tag:
            raise _Replace("its topic was recreated")
        return partitions

    async def _supervise(self) -> None:
        waiting: dict[tuple[TopicPartition, int], float] = {}
        known = len(await self._partitions())
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if error := self._app.crash_reason:
                raise _Replace(f"Faust crashed with {type(error).__name__}")
            unfinished = await self._watch.unfinished(await self._partitions())
            if self._worker.name == "ledger" and known < len(unfinished):
                await self._worker.publish([self._partitions_added(known, len(unfinished))])
            known = len(unfinished)
            now = time.monotonic()
            heads = [(partition, offsets.start) for partition, offsets in unfinished.items() if offsets]
            self._worker.report_lag(
                sum(map(len, unfinished.values())), moved=not waiting.keys() <= set(heads)
            )
            idle = [partition for partition in self._assigned() if not unfinished.get(partition, True)]
            self._worker.caught_up = frozenset(kafka.source_of(*partition) for partition in idle)
            waiting = {head: waiting.get(head, now) for head in heads}
            starved = now - min(waiting.values(), default=now) - self._settings.session_seconds
            if starved > STARVED_SECONDS and not self._working:
                raise _Replace("it was getting nothing, though entries were waiting")

    def _partitions_added(self, before: int, after: int) -> Outgoing:
        message = (
            f"{self._topics[0]} went from {before} partitions to {after}. Each new one begins a chain. "
            "Some people move to another partition, where the rules that span calls start afresh."
        )
        title = "Partitions were added to the event log"
        return pipeline_alert("partitions.added", title, message, self._tag, after, severity="medium")

    def _assigned(self) -> set[TopicPartition]:
        with suppress(faust.exceptions.ConsumerNotStarted):
            return {TopicPartition(*partition) for partition in self._app.consumer.assignment()}
        return set()

    async def run(self, finish: asyncio.Event) -> None:
        starting = asyncio.create_task(self._start())
        try:
            await run_together(self._supervise(), self._fail(), self._drain(finish))
        finally:
            self._worker.caught_up = frozenset()
            starting.cancel()
            stopping = asyncio.create_task(self._stop())
            await asyncio.wait([stopping], timeout=STOP_SECONDS)

    async def _drain(self, finish: asyncio.Event) -> None:
        await finish.wait()
        unfinished = await self._watch.unfinished(await self._partitions())
        ends = {partition: offsets.stop for partition, offsets in unfinished.items() if offsets}
        while self._working or any(self._next.get(p, 0) < ends.get(p, 0) for p in self._assigned() or ends):
            await asyncio.sleep(FETCH_PAUSE_SECONDS)

    async def _start(self) -> None:
        try:
            await self._app.start()
        except Exception as error:
            self._failure.put_nowait(_Replace(f"Faust did not start: {type(error).__name__}"))

    async def _fail(self) -> None:
        raise await self._failure.get()

    async def _stop(self) -> None:
        with suppress(Exception):
            async with asyncio.timeout(kafka.STOP_SECONDS):
                await self._app.consumer.commit()
        with suppress(Exception):
            await self._app.stop()


def group_name(settings: Kafka, stage: str, tag: str) -> str:
    return f"{settings.prefix}.{stage}.{tag}"


async def consume(settings: Kafka, worker: Worker, finish: asyncio.Event | None = None) -> None:
    """Feed the worker until cancelled, or until it has processed what the log held when `finish` was set."""
    finish = finish or asyncio.Event()
    topics = [settings.topic(topic) for topic in worker.plan.topics]
    while not finish.is_set():
        try:
            cluster = kafka.Cluster(settings)
            try:
                await cluster.connect()
            finally:
                await cluster.close()
            async with watching(settings) as watch:
                tag, _ = await watch.describe(topics)
            await pause(0)
            async with watching(settings, group_name(settings, worker.name, tag)) as watch:
                await _Run(settings, worker, watch, topics, tag).run(finish)
                return
        except _Replace as reason:
            logger.warning("restarting the %s stage's consumer: %s", worker.name, reason)
        except kafka.KAFKA_ERRORS as error:
            worker.report_outage(kafka.explain(settings, error))
        await pause(RESTART_SECONDS)
