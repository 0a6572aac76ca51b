"""Kafka, with no failover: every call either succeeds or raises one of `KAFKA_ERRORS`.

Batches go to the brokers through aiokafka's client, not its producer. The producer retries without a
deadline, cannot be stopped while a broker is away, and costs several times as much for each small batch.
A batch that may or may not have arrived is sent again from the spool, and readers drop repeats by event id.
"""

import asyncio
import logging
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Final

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, TopicPartition, errors
from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from infra.tls import client_context
from schemas.alerts import RETENTION_DAYS
from schemas.config.log import Kafka
from schemas.log import Entry, Outgoing, Topic

# aiokafka logs each attempt to reach a broker. An outage is logged once, by the caller.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

KAFKA_ERRORS: Final = (errors.KafkaError, OSError)  # a TimeoutError is an OSError

REQUEST_SECONDS: Final = 10
METADATA_SECONDS: Final = 5  # how soon added partitions are used
FETCH_WAIT_SECONDS: Final = 5
STOP_SECONDS: Final = 1
BATCH_BYTES: Final = 512 * 1024  # a larger value travels alone
MAX_REPLICAS: Final = 3
_ALL_REPLICAS: Final = -1
_DAY_MS: Final = 86_400_000


def client_options(settings: Kafka) -> dict[str, Any]:
    """For any aiokafka client."""
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap,
        "client_id": "customs",
        "request_timeout_ms": REQUEST_SECONDS * 1000,
        "metadata_max_age_ms": METADATA_SECONDS * 1000,
        "security_protocol": ("SASL_" if settings.sasl else "") + ("SSL" if settings.tls else "PLAINTEXT"),
        "ssl_context": client_context(settings.tls) if settings.tls else None,
    }
    if settings.sasl:
        options["sasl_mechanism"] = settings.sasl.mechanism
        options["sasl_plain_username"] = settings.sasl.username
        options["sasl_plain_password"] = settings.sasl.password.get_secret_value()
    return options


def explain(settings: Kafka, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        cause = "no answer in time"
    elif isinstance(error, errors.KafkaConnectionError | errors.NodeNotReadyError):
        cause = "no broker accepted the connection; check that one runs there, and `tls` and `sasl`"
    else:
        cause = str(error) or type(error).__name__
    return f"Kafka at {settings.bootstrap}: {cause}"


def source_of(topic: str, partition: int) -> str:
    return f"{topic}/{partition}"


def entry_of(message: Any) -> Entry:
    key = (message.key or b"").decode(errors="replace")
    return Entry(source_of(message.topic, message.partition), message.offset, message.value or b"", key)


class Cluster:
    """A connection, with every topic in place. Replace it after any error."""

    def __init__(self, settings: Kafka) -> None:
        self._settings = settings
        self._names = {topic: settings.topic(topic) for topic in Topic}
        self._client = AIOKafkaClient(**client_options(settings))

    async def connect(self) -> None:
        async with asyncio.timeout(REQUEST_SECONDS):
            await self._client.bootstrap()
            while waiting := await self._unready_topics():
                await self._create(waiting)
                await asyncio.sleep(0.05)
            await self._client.set_topics(list(self._names.values()))

    async def close(self) -> None:
        await self._client.close()

    async def _unready_topics(self) -> list[Topic]:
        # A broker that created a topic by itself would give it the wrong settings.
        request = MetadataRequest(list(self._names.values()), allow_auto_topic_creation=False)
        metadata = await self._client.send(self._client.get_random_node(), request)
        codes = {name: code for code, name, *_ in metadata.topics}
        for name, code in codes.items():
            if code == errors.TopicAuthorizationFailedError.errno:
                raise errors.TopicAuthorizationFailedError(name)
        return [topic for topic, name in self._names.items() if codes[name]]

    async def _create(self, topics: list[Topic]) -> None:
        replicas = min(MAX_REPLICAS, len(self._client.cluster.brokers()))
        safe = {"min.insync.replicas": max(1, replicas - 1), "unclean.leader.election.enable": "false"}
        wanted: list[tuple[Any, ...]] = []
        for topic in topics:
            partitions = self._settings.partitions if topic is Topic.EVENTS else 1
            configs = [(name, str(value)) for name, value in (safe | self._retention(topic)).items()]
            wanted.append((self._names[topic], partitions, replicas, [], configs))
        request = CreateTopicsRequest(wanted, timeout=REQUEST_SECONDS * 1000, validate_only=False)
        response = await self._client.send(self._client.get_random_node(), request)
        for name, code, *_ in response.topic_errors:
            if code not in (0, errors.TopicAlreadyExistsError.errno):
                raise errors.for_code(code)(f"cannot create {name}")

    def _retention(self, topic: Topic) -> dict[str, object]:
        if topic is Topic.CONTROL:
            # The lag leaves time to put back a message that a forged one with its key would displace.
            return {"cleanup.policy": "compact", "min.compaction.lag.ms": 7 * _DAY_MS}
        if topic is Topic.CHECKPOINTS:
            # Each chain's newest is kept for ever. Short segments keep the topic quick to read.
            return {"cleanup.policy": "compact", "segment.ms": 600_000, "min.cleanable.dirty.ratio": 0.1}
        days = self._settings.retention_days if topic is Topic.EVENTS else RETENTION_DAYS
        # Only a closed segment is deleted, so without daily segments erased bodies would outstay the period.
        return {"cleanup.policy": "delete", "retention.ms": int(days * _DAY_MS), "segment.ms": _DAY_MS}

    async def send(self, messages: Sequence[Outgoing]) -> None:
        """Every in-sync replica has all of the messages when this returns."""
        routed: dict[tuple[str, int], list[tuple[bytes, bytes]]] = defaultdict(list)
        counts: dict[Topic, int] = {}
        for topic, key, value in messages:
            name, raw_key = self._names[topic], key.encode(errors="replace")
            if topic not in counts:
                counts[topic] = len(self._client.cluster.partitions_for_topic(name) or [0])
            routed[name, zlib.crc32(raw_key) % counts[topic]].append((raw_key, value))
        # A request may carry one batch for each partition.
        while routed:
            by_leader: dict[int, dict[str, list[tuple[int, bytes]]]] = defaultdict(lambda: defaultdict(list))
            for (name, partition), records in routed.items():
                leader = self._client.cluster.leader_for_partition(TopicPartition(name, partition))
                if leader in (None, -1):
                    raise errors.LeaderNotAvailableError(source_of(name, partition))
                by_leader[leader][name].append((partition, _take_batch(records)))
            requests = [self._produce(leader, topics) for leader, topics in by_leader.items()]
            await (requests[0] if len(requests) == 1 else asyncio.gather(*requests))
            routed = {where: records for where, records in routed.items() if records}

    async def _produce(self, leader: int, topics: dict[str, list[tuple[int, bytes]]]) -> None:
        request = ProduceRequest(None, _ALL_REPLICAS, REQUEST_SECONDS * 1000, list(topics.items()))
        for name, partitions in (await self._client.send(leader, request)).topics:
            for partition, code, *_ in partitions:
                if code:
                    raise errors.for_code(code)(source_of(name, partition))


def _take_batch(records: list[tuple[bytes, bytes]]) -> bytes:
    """Remove as many of the first records as fit in one batch."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, BATCH_BYTES)
    taken = 0
    for key, value in records:
        if builder.append(taken, None, key, value, []) is None:
            break
        taken += 1
    del records[:taken]
    return bytes(builder.build())


@asynccontextmanager
async def consuming(settings: Kafka, *topics: str, **options: Any) -> AsyncIterator[Any]:
    consumer = AIOKafkaConsumer(
        *topics, **client_options(settings), auto_offset_reset="earliest", enable_auto_commit=False, **options
    )
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            await consumer.start()
        yield consumer
    finally:
        await stop(consumer)


async def stop(consumer: Any) -> None:
    """With its broker away, a consumer's `stop` may hang, or raise CancelledError and leave its client."""
    for step in (consumer.stop, consumer._client.close):
        task = asyncio.create_task(step())
        try:
            await asyncio.wait([task], timeout=STOP_SECONDS)
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()


async def read(settings: Kafka, topic: Topic, *, follow: bool) -> AsyncGenerator[list[Entry], None]:
    # A question about offsets waits behind any fetch that is waiting for entries.
    wait_ms = FETCH_WAIT_SECONDS * 1000 if follow else 20
    async with consuming(settings, settings.topic(topic), fetch_max_wait_ms=wait_ms) as consumer:
        ends = {} if follow else await consumer.end_offsets(list(consumer.assignment()))
        deadline = time.monotonic() + REQUEST_SECONDS
        while follow or await _short_of(consumer, ends):
            fetched = await consumer.getmany(timeout_ms=wait_ms)
            if entries := [entry_of(message) for messages in fetched.values() for message in messages]:
                yield entries
                deadline = time.monotonic() + REQUEST_SECONDS
            elif not follow and time.monotonic() > deadline:
                raise TimeoutError


async def _short_of(consumer: Any, ends: dict[TopicPartition, int]) -> bool:
    async with asyncio.timeout(REQUEST_SECONDS):
        return any([await consumer.position(partition) < end for partition, end in ends.items()])
