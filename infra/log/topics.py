"""The topics' settings: creating the topics with them, and checking the topics that exist."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Any, Final

from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from infra.log.commit import MAX_VALUE_BYTES
from schemas.alerts import RETENTION_DAYS
from schemas.config.log import Kafka
from schemas.log import Topic

logger = logging.getLogger(__name__)

SAFE_REPLICAS: Final = 3
_DAY_MS: Final = 86_400_000
# A managed cluster may refuse any other option, and the topic is then made without it.
_ESSENTIAL: Final = ("cleanup.policy", "retention.ms", "min.insync.replicas")


async def create_missing(admin: Any, settings: Kafka) -> None:
    """Returns once the cluster lists every topic. One that exists is never changed."""
    names = {settings.topic(topic): topic for topic in Topic}
    replicas = settings.replicas or SAFE_REPLICAS
    refused: set[str] = set()
    while missing := names.keys() - set(await admin.list_topics()):
        wanted = {name: _new(settings, names[name], replicas, refused) for name in sorted(missing)}
        for name, code, explanation in (await admin.create_topics(list(wanted.values()))).topic_errors:
            if code in (0, errors.TopicAlreadyExistsError.errno):
                continue
            too_few = code == errors.InvalidReplicationFactorError.errno
            named = {option for option in wanted[name].topic_configs if option in (explanation or "")}
            if too_few and (fewer := await _replicas(admin, settings)) < replicas:
                logger.warning("Kafka has one broker, so the topics get one replica")
                replicas = fewer
            elif optional := named.difference(_ESSENTIAL):
                logger.warning("creating %s without %s: %s", name, ", ".join(sorted(optional)), explanation)
                refused |= optional
            else:
                advice = (
                    "Start the other brokers, or set kafka.replicas" if too_few else "Or create it yourself"
                )
                raise errors.for_code(code)(f"cannot create {name}: {explanation} {advice}")
            break
        await asyncio.sleep(0.05)


async def _replicas(admin: Any, settings: Kafka) -> int:
    """How many a topic should have. It does not depend on how many of several brokers are up."""
    brokers = (await admin.describe_cluster())["brokers"]
    if settings.replicas or len(brokers) > 1:
        return settings.replicas or SAFE_REPLICAS
    # A broker that is meant to be alone has this at 1, or no consumer group could work.
    wanted = {"offsets.topic.replication.factor": None}
    (response,) = await admin.describe_configs(
        [ConfigResource(ConfigResourceType.BROKER, str(brokers[0]["node_id"]), wanted)]
    )
    told = [value for _, value, *_ in response.resources[0][-1]]  # nothing, without the right to ask
    alone = told == ["1"] if told else "," not in settings.bootstrap
    return 1 if alone else SAFE_REPLICAS


async def check(admin: Any, settings: Kafka) -> tuple[list[str], list[str]]:
    """What is unsafe about the topics that exist, and what could not be checked."""
    names = {settings.topic(topic): topic for topic in Topic}
    described = {each["topic"]: each["partitions"] for each in await admin.describe_topics(list(names))}
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in names if described.get(name)]
    replicas, unsafe, unchecked = await _replicas(admin, settings), [], []
    for response in await admin.describe_configs(resources):
        for code, _, _, name, entries in response.resources:
            if code == errors.TopicAuthorizationFailedError.errno:
                unchecked = ["the topics' settings were not checked: allow DescribeConfigs on them"]
            options = {option: value for option, value, *_ in entries if value is not None}
            faults = _faults(settings, names[name], replicas, described[name], options)
            unsafe += [f"{name} {fault}" for fault in faults]
    return unsafe, unchecked


def _faults(
    settings: Kafka, topic: Topic, replicas: int, partitions: list[Any], has: dict[str, str]
) -> Iterator[str]:
    if (fewest := min(len(partition["replicas"]) for partition in partitions)) < replicas:
        yield f"has a replication factor of {fewest}: raise it to {replicas}, or set kafka.replicas"
    if topic is Topic.CONTROL and len(partitions) > 1:
        yield f"has {len(partitions)} partitions, and needs one"
    wanted = _new(settings, topic, replicas, set()).topic_configs | {
        "max.message.bytes": MAX_VALUE_BYTES + 1024
    }
    at_least, exactly = ["min.insync.replicas", "max.message.bytes"], ["unclean.leader.election.enable"]
    if topic in (Topic.EVENTS, Topic.CONTROL, Topic.CHECKPOINTS):
        exactly.append("cleanup.policy")
    if topic is Topic.EVENTS and has.get("retention.ms") != "-1":
        at_least.append("retention.ms")
    for option in filter(has.__contains__, (*at_least, *exactly)):
        if has[option] != wanted[option] if option in exactly else int(has[option]) < int(wanted[option]):
            yield f"has {option}={has[option]}: set it to {wanted[option]}"


def _new(settings: Kafka, topic: Topic, replicas: int, refused: set[str]) -> NewTopic:
    safe = {"min.insync.replicas": max(1, replicas - 1), "unclean.leader.election.enable": "false"}
    options = {
        key: str(value) for key, value in (safe | _retention(settings, topic)).items() if key not in refused
    }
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
