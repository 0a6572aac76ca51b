"""The Faust runner: for each stage, one app with one agent, in a consumer group of its own.

Faust looks after the group, the flow and the commits. Three things are not left to it:

1. No entry is missed. Faust drops events around a rebalance, so before a partition's entries are processed
   out of sequence, whatever lies between them and the committed offset is read directly.
2. A recreated topic is read from its start. The group's name holds the topic's id.
3. Nothing halts for good. An app that crashes, or gets nothing while it has lag, is replaced.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from functools import partial
from typing import Any, Final

import faust
from aiokafka import TopicPartition
from faust.auth import OAuthCredentials
from mode import CrashingSupervisor

from infra.log import kafka
from infra.log.kafka_internals import STOP_SECONDS, Cluster
from infra.tasks import pause, run_together
from processors.runners.faust_internals import FETCH_PAUSE_SECONDS, ConsumerApp
from processors.runners.worker import Worker
from processors.stages.base import batches
from schemas.alerts import pipeline_alert
from schemas.config.log import Kafka
from schemas.log import Entry, Outgoing, Topic

logger = logging.getLogger(__name__)

FETCHES_HELD: Final = 32  # each of at most about 1 MB
WATCH_SECONDS: Final = 2
STARVED_SECONDS: Final = 20  # beyond the session timeout
DRAIN_SECONDS: Final = 4
RESTART_SECONDS: Final = 1


class _Replace(Exception):
    """The app must be replaced, for the reason given."""


class FaustRunner:
    def __init__(self, settings: Kafka) -> None:
        self._settings = settings
        self._consumers: dict[Worker, _Consumer] = {}

    async def run(self, workers: Collection[Worker]) -> None:
        await run_together(asyncio.Event().wait(), *map(self._feed, workers))

    async def drain(self, workers: Collection[Worker]) -> None:
        with suppress(_Replace, *kafka.KAFKA_ERRORS):
            async with asyncio.timeout(DRAIN_SECONDS):
                await asyncio.gather(*(consumer.drain() for consumer in self._consumers.values()))
        await asyncio.gather(*(each.call(each.stage.finish) for each in workers if not each.problem))

    async def _feed(self, worker: Worker) -> None:
        settings = self._settings
        topics = [settings.topic(topic) for topic in worker.stage.topics]
        while True:
            try:
                async with kafka.connected(settings) as cluster:
                    tag, _ = await cluster.describe(topics)
                    group = f"{settings.prefix}.{worker.name}.{tag}"
                    async with kafka.consuming(settings, group_id=group) as reader:
                        await pause(0)
                        self._consumers[worker] = _Consumer(settings, worker, cluster, reader, group)
                        await self._consumers[worker].run()
            except _Replace as reason:
                logger.warning("restarting the %s stage's consumer: %s", worker.name, reason)
            except kafka.KAFKA_ERRORS as error:
                worker.report_outage(kafka.explain(settings, error))
            finally:
                self._consumers.pop(worker, None)
            await pause(RESTART_SECONDS)


class _Consumer:
    """One Faust app's life. `reader` is a plain consumer that looks at the group without joining it."""

    def __init__(self, settings: Kafka, worker: Worker, cluster: Cluster, reader: Any, group: str) -> None:
        self._worker, self._cluster, self._reader, self._group = worker, cluster, reader, group
        self._topics = [settings.topic(topic) for topic in worker.stage.topics]
        self._patience = settings.session_seconds + STARVED_SECONDS
        self._next: dict[TopicPartition, int] = {}
        self._batches: asyncio.Queue[list[Any]] = asyncio.Queue()
        self._working = False
        self._app = _new_app(settings, group)
        self._app.agent(self._app.topic(*self._topics), name=worker.name)(self._agent)

    async def run(self) -> None:
        try:
            await run_together(self._start(), self._work(), self._watch())
        finally:
            self._worker.stage.caught_up = frozenset()
            await asyncio.wait([asyncio.create_task(self._stop())], timeout=5 * STOP_SECONDS)

    async def drain(self) -> None:
        unfinished = await kafka.unfinished(self._reader, await self._partitions())
        ends = {partition: offsets.stop for partition, offsets in unfinished.items() if offsets}
        while self._working or any(self._next.get(p, 0) < ends.get(p, 0) for p in self._assigned() or ends):
            await asyncio.sleep(FETCH_PAUSE_SECONDS)

    async def _agent(self, stream: Any) -> AsyncIterator[None]:
        """Leaves the work to another task: an error here would make Faust acknowledge the whole batch."""
        async for events in stream.noack().noack_take(FETCHES_HELD, within=self._worker.stage.gather_seconds):
            self._batches.put_nowait(events)
            await self._batches.join()
            yield

    async def _work(self) -> None:
        while True:
            events = await self._batches.get()
            self._working = True
            await self._partitions()
            entries: list[Entry] = []
            for event in events:
                partition, fetched = TopicPartition(*event.message.tp), event.headers["entries"]
                if fetched[0].offset != self._next.get(partition):
                    await self._deliver(entries)
                    entries = []
                    await self._deliver_missed(partition, fetched[0].offset)
                entries += fetched
                self._next[partition] = fetched[-1].offset + 1
            await self._deliver(entries)
            for event in events:
                event.ack()
            self._working = False
            self._batches.task_done()

    async def _deliver_missed(self, partition: TopicPartition, before: int) -> None:
        unfinished = (await kafka.unfinished(self._reader, [partition]))[partition]
        if missed := range(max(unfinished.start, self._next.get(partition, 0)), before):
            async for entries in kafka.read_range(self._reader, partition, missed):
                await self._deliver(entries)

    async def _deliver(self, entries: list[Entry]) -> None:
        for batch in batches(entries, self._worker.stage.batch_bytes):
            await self._worker.process(batch)

    async def _partitions(self) -> list[TopicPartition]:
        tag, partitions = await self._cluster.describe(self._topics)
        if not self._group.endswith(tag):
            raise _Replace("its topic was recreated")
        return partitions

    async def _watch(self) -> None:
        """Reports the group's lag, and raises when the app must be replaced."""
        waiting: dict[tuple[TopicPartition, int], float] = {}  # since when each first entry has waited
        worker, known = self._worker, len(await self._partitions())
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if error := self._app.crash_reason:
                raise _Replace(f"Faust crashed with {type(error).__name__}")
            unfinished = await kafka.unfinished(self._reader, await self._partitions())
            if known < len(unfinished) and Topic.EVENTS in worker.stage.topics:
                await worker.call(partial(_partitions_added, self._topics[0], known, len(unfinished)))
            known, now = len(unfinished), time.monotonic()
            heads = {(partition, offsets.start) for partition, offsets in unfinished.items() if offsets}
            worker.report_lag(sum(map(len, unfinished.values())), moved=not waiting.keys() <= heads)
            idle = [partition for partition in self._assigned() if not unfinished.get(partition, True)]
            worker.stage.caught_up = frozenset(kafka.source_of(*partition) for partition in idle)
            waiting = {head: waiting.get(head, now) for head in heads}
            if now - min(waiting.values(), default=now) > self._patience and not self._working:
                raise _Replace("it was getting nothing, though entries were waiting")

    def _assigned(self) -> set[TopicPartition]:
        with suppress(faust.exceptions.ConsumerNotStarted):
            return {TopicPartition(*partition) for partition in self._app.consumer.assignment()}
        return set()

    async def _start(self) -> None:
        try:
            await self._app.start()
        except Exception as error:
            raise _Replace(f"Faust did not start: {type(error).__name__}") from None
        await asyncio.Event().wait()

    async def _stop(self) -> None:
        with suppress(Exception):
            await asyncio.wait_for(self._app.consumer.commit(), STOP_SECONDS)
        with suppress(Exception):
            await self._app.stop()


def _partitions_added(topic: str, before: int, after: int) -> list[Outgoing]:
    title = "Partitions were added to the event log"
    message = (
        f"{topic} went from {before} partitions to {after}. Each new one begins a chain. "
        "Some people move to another partition, where the rules that span calls start afresh."
    )
    return [pipeline_alert("partitions.added", title, message, topic, after, severity="medium")]


def _credentials(settings: Kafka) -> Any:
    options = kafka.client_options(settings)
    context = options["ssl_context"]
    if provider := options.get("sasl_oauth_token_provider"):
        return OAuthCredentials(oauth_cb=provider, ssl_context=context)
    if sasl := settings.sasl:
        password = sasl.password.get_secret_value()
        return faust.SASLCredentials(
            username=sasl.username, password=password, mechanism=sasl.mechanism, ssl_context=context
        )
    return context and faust.SSLCredentials(context)


def _new_app(settings: Kafka, group: str) -> Any:
    return ConsumerApp(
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
