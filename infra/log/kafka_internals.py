"""The only use of what aiokafka does not publish. Its public clients would each lose a promise:

- The producer retries without a deadline, cannot be stopped while a broker is away, and costs several times
  as much for each small batch. So batches go straight to the brokers.
- None gives a topic's id, which alone tells a recreated topic from the old one.
- A consumer's `stop` may never end.
- Each lets a broker create a topic that it asks about, with the wrong settings.
"""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import aiokafka.admin.client
import aiokafka.client
from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.protocol import types
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from schemas.config.log import Kafka
from schemas.log import Outgoing, Topic

REQUEST_SECONDS: Final = 10
STOP_SECONDS: Final = 1
BATCH_BYTES: Final = 512 * 1024  # a larger value travels alone
_ALL_REPLICAS: Final = -1

for _module in (aiokafka.client, aiokafka.admin.client):
    _module.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)

_TEXT, _INT, _Array = types.CompactString("utf-8"), types.Int32, types.CompactArray
_UUID = (("id_high", types.Int64), ("id_low", types.Int64))
_ERROR, _TAGS = ("error", types.Int16), ("tags", types.TaggedFields)


# Metadata v10 (KIP-516) is the first that gives a topic's id. aiokafka stops at v5.
class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _PARTITION = (
        *(_ERROR, ("index", _INT), ("leader", _INT), ("epoch", _INT)),
        *(("replicas", _Array(_INT)), ("in_sync", _Array(_INT)), ("offline", _Array(_INT)), _TAGS),
    )
    _TOPIC = (
        *(_ERROR, ("name", _TEXT), *_UUID, ("internal", types.Boolean)),
        *(("partitions", _Array(*_PARTITION)), ("operations", _INT), _TAGS),
    )
    SCHEMA = types.Schema(
        ("throttle", _INT),
        ("brokers", _Array(("id", _INT), ("host", _TEXT), ("port", _INT), ("rack", _TEXT), _TAGS)),
        ("cluster", _TEXT),
        ("controller", _INT),
        ("topics", _Array(*_TOPIC)),
        ("operations", _INT),
        _TAGS,
    )


class _MetadataStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 3, 10, True, _MetadataResponse
    SCHEMA = types.Schema(
        ("topics", _Array(*_UUID, ("name", _TEXT), _TAGS)),
        *((flag, types.Boolean) for flag in ("create", "cluster_operations", "topic_operations")),
        _TAGS,
    )


class _Metadata(Request[_MetadataStruct]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: Sequence[str]) -> None:
        self._topics = topics

    def build(self, struct: Any) -> Any:
        return struct([(0, 0, name, {}) for name in self._topics], False, False, False, {})


class Cluster:
    """A connection to the brokers. Replace it after any error."""

    def __init__(self, settings: Kafka, client: AIOKafkaClient) -> None:
        self._names, self._client = {topic: settings.topic(topic) for topic in Topic}, client

    async def describe(self, topics: Sequence[str]) -> tuple[str, list[TopicPartition]]:
        """A tag that changes when one of the topics is recreated, and their partitions."""
        try:
            metadata = await self._client.send(self._client.get_random_node(), _Metadata(topics))
        except NotImplementedError:
            raise errors.IncompatibleBrokerVersion("Customs needs Kafka 2.8 or later") from None
        tag, partitions = 0, []
        for code, name, _, id_low, _, described, *_ in metadata.topics:
            if code:
                raise errors.for_code(code)(name)
            tag ^= id_low & 0xFFFFFFFF
            partitions += [TopicPartition(name, partition[1]) for partition in described]
        return f"{tag:08x}", partitions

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
                    raise errors.LeaderNotAvailableError(f"{name}/{partition}")
                by_leader[leader][name].append((partition, _take_batch(records)))
            requests = [self._produce(leader, topics) for leader, topics in by_leader.items()]
            await (requests[0] if len(requests) == 1 else asyncio.gather(*requests))
            routed = {where: records for where, records in routed.items() if records}

    async def _produce(self, leader: int, topics: dict[str, list[tuple[int, bytes]]]) -> None:
        request = ProduceRequest(None, _ALL_REPLICAS, REQUEST_SECONDS * 1000, list(topics.items()))
        for name, partitions in (await self._client.send(leader, request)).topics:
            for partition, code, *_ in partitions:
                if code:
                    raise errors.for_code(code)(f"{name}/{partition}")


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


async def stop(consumer: Any) -> None:
    """With its broker away, a consumer's `stop` may hang, or raise CancelledError and leave its client."""
    for step in (consumer.stop, consumer._client.close):
        task = asyncio.create_task(step())
        try:
            await asyncio.wait([task], timeout=STOP_SECONDS)
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()
