"""The topics' settings, and their creation."""

import asyncio
from typing import Any, Final

from aiokafka import errors
from aiokafka.admin import NewTopic

from schemas.alerts import RETENTION_DAYS
from schemas.config.log import Kafka
from schemas.log import Topic

MAX_REPLICAS: Final = 3
_DAY_MS: Final = 86_400_000


async def create_missing(admin: Any, settings: Kafka) -> None:
    """Returns once the cluster lists every topic. One that exists is never changed."""
    names = {settings.topic(topic): topic for topic in Topic}
    while missing := names.keys() - set(await admin.list_topics()):
        replicas = min(MAX_REPLICAS, len((await admin.describe_cluster())["brokers"]))
        response = await admin.create_topics([_new(settings, names[name], replicas) for name in missing])
        for name, code, *_ in response.topic_errors:
            if code not in (0, errors.TopicAlreadyExistsError.errno):
                raise errors.for_code(code)(f"cannot create {name}")
        await asyncio.sleep(0.05)


def _new(settings: Kafka, topic: Topic, replicas: int) -> NewTopic:
    safe = {"min.insync.replicas": max(1, replicas - 1), "unclean.leader.election.enable": "false"}
    options = {name: str(value) for name, value in (safe | _retention(settings, topic)).items()}
    partitions = settings.partitions if topic is Topic.EVENTS else 1
    return NewTopic(settings.topic(topic), partitions, replicas, topic_configs=options)


def _retention(settings: Kafka, topic: Topic) -> dict[str, object]:
    if topic is Topic.CONTROL:
        # The lag leaves time to put back a message that a forged one with its key would displace.
        return {"cleanup.policy": "compact", "min.compaction.lag.ms": 7 * _DAY_MS}
    if topic is Topic.CHECKPOINTS:
        # Each chain's newest is kept for ever. Short segments keep the topic quick to read.
        return {"cleanup.policy": "compact", "segment.ms": 600_000, "min.cleanable.dirty.ratio": 0.1}
    days = settings.retention_days if topic is Topic.EVENTS else RETENTION_DAYS
    # Only a closed segment is deleted, so without daily segments erased bodies would outstay the period.
    return {"cleanup.policy": "delete", "retention.ms": int(days * _DAY_MS), "segment.ms": _DAY_MS}
