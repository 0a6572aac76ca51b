"""Kafka, with no failover: every call either succeeds or raises one of `KAFKA_ERRORS`."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, Final

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient

from infra.log import topics
from infra.log.kafka_internals import REQUEST_SECONDS as REQUEST_SECONDS
from infra.log.kafka_internals import Cluster, stop
from infra.log.kafka_tokens import token_provider
from infra.tls import client_context
from schemas.config.log import Kafka
from schemas.log import Entry, Topic

# aiokafka logs each attempt to reach a broker. An outage is logged once, by the caller.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

KAFKA_ERRORS: Final = (errors.KafkaError, OSError)  # a TimeoutError is an OSError

METADATA_SECONDS: Final = 5  # how soon added partitions are used
FETCH_WAIT_SECONDS: Final = 5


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
        if settings.sasl.mechanism == "OAUTHBEARER":
            options["sasl_oauth_token_provider"] = token_provider(settings.sasl)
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


def entries_of(partition: TopicPartition, messages: Iterable[Any]) -> list[Entry]:
    source = source_of(*partition)
    return [
        Entry(source, each.offset, each.value or b"", each.key.decode("utf-8", "replace") if each.key else "")
        for each in messages
    ]


@asynccontextmanager
async def administering(settings: Kafka) -> AsyncIterator[Any]:
    admin = AIOKafkaAdminClient(**(options := client_options(settings)))
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            if provider := options.get("sasl_oauth_token_provider"):
                await provider.token()  # the client would hide why it got none
            await admin.start()
            yield admin
    finally:
        await admin.close()


@asynccontextmanager
async def connected(settings: Kafka) -> AsyncIterator[Cluster]:
    """With every topic in place."""
    async with administering(settings) as admin:
        await topics.create_missing(admin, settings)
    client = AIOKafkaClient(**client_options(settings))
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            await client.bootstrap()
            await client.set_topics([settings.topic(topic) for topic in Topic])
        yield Cluster(settings, client)
    finally:
        await client.close()


@asynccontextmanager
async def consuming(settings: Kafka, *names: str, **options: Any) -> AsyncIterator[Any]:
    consumer = AIOKafkaConsumer(
        *names, **client_options(settings), auto_offset_reset="earliest", enable_auto_commit=False, **options
    )
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            await consumer.start()
        yield consumer
    finally:
        await stop(consumer)


async def unfinished(consumer: Any, partitions: list[TopicPartition]) -> dict[TopicPartition, range]:
    """For each partition, the offsets that are still held and that the consumer's group has not committed."""
    async with asyncio.timeout(REQUEST_SECONDS):
        firsts = await consumer.beginning_offsets(partitions)
        return {
            partition: range(max(firsts[partition], await consumer.committed(partition) or 0), end)
            for partition, end in (await consumer.end_offsets(partitions)).items()
        }


async def read_range(consumer: Any, partition: TopicPartition, offsets: range) -> AsyncIterator[list[Entry]]:
    """Those of the offsets that the partition holds."""
    consumer.assign([partition])
    try:
        consumer.seek(partition, offsets.start)
        while await asyncio.wait_for(consumer.position(partition), REQUEST_SECONDS) < offsets.stop:
            if not (fetched := await consumer.getmany(timeout_ms=REQUEST_SECONDS * 1000)):
                raise TimeoutError
            yield entries_of(partition, (each for each in fetched[partition] if each.offset in offsets))
    finally:
        consumer.unsubscribe()


async def read(settings: Kafka, topic: Topic, *, follow: bool) -> AsyncGenerator[list[Entry], None]:
    # A question about offsets waits behind any fetch that is waiting for entries.
    wait_ms = FETCH_WAIT_SECONDS * 1000 if follow else 20
    async with consuming(settings, settings.topic(topic), fetch_max_wait_ms=wait_ms) as consumer:
        while follow:
            fetched = await consumer.getmany(timeout_ms=wait_ms)
            if entries := [entry for pair in fetched.items() for entry in entries_of(*pair)]:
                yield entries
        partitions = list(consumer.assignment())
        firsts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        consumer.unsubscribe()
        for partition, end in ends.items():
            async for entries in read_range(consumer, partition, range(firsts[partition], end)):
                yield entries
