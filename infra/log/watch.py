"""What a worker asks Kafka beside its Faust app: a topic's identity, its group's progress, some entries."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    TaggedFields,
)

from infra.log.kafka import REQUEST_SECONDS, consuming, entry_of
from schemas.config.log import Kafka
from schemas.log import Entry

_TEXT = CompactString("utf-8")
_UUID = (("id_high", Int64), ("id_low", Int64))
_TAGS = ("tags", TaggedFields)


# Metadata v10 (KIP-516) is the first that gives a topic's id. aiokafka stops at v5.
class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _PARTITION = (
        *(("error", Int16), ("index", Int32), ("leader", Int32), ("epoch", Int32)),
        *((nodes, CompactArray(Int32)) for nodes in ("replicas", "in_sync", "offline")),
        _TAGS,
    )
    _TOPIC = (
        *(("error", Int16), ("name", _TEXT), *_UUID, ("internal", Boolean)),
        *(("partitions", CompactArray(*_PARTITION)), ("operations", Int32), _TAGS),
    )
    SCHEMA = Schema(
        ("throttle", Int32),
        ("brokers", CompactArray(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", CompactArray(*_TOPIC)),
        ("operations", Int32),
        _TAGS,
    )


class _MetadataStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 3, 10, True, _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(*_UUID, ("name", _TEXT), _TAGS)),
        *((flag, Boolean) for flag in ("create", "cluster_operations", "topic_operations")),
        _TAGS,
    )


class _Metadata(Request[_MetadataStruct]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: Sequence[str]) -> None:
        self._topics = topics

    def build(self, struct: Any) -> Any:
        return struct([(0, 0, name, {}) for name in self._topics], False, False, False, {})


class Watch:
    """Looks at topics, and at a group without joining it. Raises one of `KAFKA_ERRORS`."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    async def describe(self, topics: Sequence[str]) -> tuple[str, list[TopicPartition]]:
        """A tag that changes when one of the topics is recreated, and their partitions."""
        client = self._consumer._client
        try:
            metadata = await client.send(client.get_random_node(), _Metadata(topics))
        except NotImplementedError:
            raise errors.IncompatibleBrokerVersion("the processors need Kafka 2.8 or later") from None
        tag, partitions = 0, []
        for code, name, _, id_low, _, described, *_ in metadata.topics:
            if code:
                raise errors.for_code(code)(name)
            tag ^= id_low & 0xFFFFFFFF
            partitions += [TopicPartition(name, partition[1]) for partition in described]
        return f"{tag:08x}", partitions

    async def unfinished(self, partitions: list[TopicPartition]) -> dict[TopicPartition, range]:
        """For each partition, the offsets that are still held and that the group has not committed."""
        async with asyncio.timeout(REQUEST_SECONDS):
            await self._consumer._client.set_topics([partition.topic for partition in partitions])
            firsts = await self._consumer.beginning_offsets(partitions)
            ends = await self._consumer.end_offsets(partitions)
            return {
                partition: range(max(firsts[partition], await self._consumer.committed(partition) or 0), end)
                for partition, end in ends.items()
            }

    async def entries(self, partition: TopicPartition, offsets: range) -> AsyncIterator[list[Entry]]:
        """Those of the offsets that the partition holds."""
        self._consumer.assign([partition])
        try:
            self._consumer.seek(partition, offsets.start)
            while await self._consumer.position(partition) < offsets.stop:
                fetched = await self._consumer.getmany(timeout_ms=REQUEST_SECONDS * 1000)
                if not fetched:
                    raise TimeoutError
                yield [entry_of(message) for message in fetched[partition] if message.offset in offsets]
        finally:
            self._consumer.unsubscribe()


@asynccontextmanager
async def watching(settings: Kafka, group: str | None = None) -> AsyncIterator[Watch]:
    async with consuming(settings, group_id=group) as consumer:
        yield Watch(consumer)
