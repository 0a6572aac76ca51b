"""Topics are made only on purpose, and what is unsafe about them is said."""

import asyncio
import json

import pytest
from aiokafka import errors
from aiokafka.admin import NewTopic

from infra.log import kafka, topics
from schemas.config.log import Kafka
from schemas.log import Topic
from tests.support.kafka import administer, kafka_settings
from tests.support.programs import eventually
from tests.support.stack import Stack


async def connect(settings):
    async with kafka.connected(settings), kafka.administering(settings) as admin:
        return await topics.check(admin, settings)


async def test_no_client_brings_a_deleted_topic_back(monkeypatch):
    monkeypatch.setattr(kafka, "METADATA_SECONDS", 0.1)
    settings = Kafka(**kafka_settings())
    assert await connect(settings) == ([], [])
    name = settings.topic(Topic.CONTROL)
    async with (
        kafka.connected(settings),
        kafka.consuming(settings, name),
        kafka.administering(settings) as admin,
    ):
        await admin.delete_topics([name])
        for _ in range(10):
            await asyncio.sleep(0.1)  # each client asks about the topic meanwhile
            await admin.describe_topics([name])
        assert name not in await admin.list_topics()
    assert await connect(settings) == ([], [])


async def test_replicas_are_never_lowered_and_the_brokers_reason_is_shown():
    settings = Kafka(**kafka_settings(replicas=3))
    with pytest.raises(errors.InvalidReplicationFactorError, match=r"only 1 broker.*set kafka\.replicas"):
        await connect(settings)
    twice = f"{settings.bootstrap},{settings.bootstrap}"
    assert await connect(settings.model_copy(update={"replicas": None, "bootstrap": twice})) == ([], [])
    unsafe, _ = await connect(settings)
    assert f"{settings.prefix}.events has min.insync.replicas=1: set it to 2" in unsafe and len(unsafe) == 10


async def test_an_option_that_the_cluster_refuses_is_left_out_unless_it_is_essential(monkeypatch, caplog):
    usual = topics._retention
    monkeypatch.setattr(topics, "_retention", lambda *given: usual(*given) | {"segment.ms": "refused"})
    assert await connect(Kafka(**kafka_settings())) == ([], [])
    assert "without segment.ms: Invalid value refused" in caplog.text
    monkeypatch.setattr(topics, "_retention", lambda *given: {"cleanup.policy": "refused"})
    with pytest.raises(errors.KafkaError, match=r"Invalid value refused for configuration cleanup\.policy"):
        await connect(Kafka(**kafka_settings()))


def test_an_operators_topics_are_used_and_unsafe_ones_are_reported(tmp_path):
    settings = kafka_settings()
    stack, prefix = Stack(tmp_path, kafka=settings), settings["prefix"]
    options = {"events": {"retention.ms": "-1"}, "checkpoints": {"cleanup.policy": "compact"}}
    made = [NewTopic(f"{prefix}.{topic}", 1, 1, topic_configs=options.get(topic)) for topic in Topic]
    administer(settings, lambda admin: admin.create_topics(made))
    fault = f"{prefix}.control has cleanup.policy=delete: set it to compact"
    assert f"FAIL  Kafka: {fault}\n" in stack.customs("doctor", code=1).stdout
    with stack.running("gateway"):
        printed = eventually(lambda: stack.customs("alerts", "--format", "jsonl").stdout)
    assert [(each["rule"], each["message"]) for each in map(json.loads, printed.splitlines())] == [
        ("topic.unsafe", fault)
    ]
