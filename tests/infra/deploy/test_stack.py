"""The compose stack with its demo profile. CUSTOMS_TEST_DOCKER=1 has Docker run it."""

import base64
import json
import os
import re
import urllib.request
from urllib.parse import urlsplit

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from schemas.log import Topic
from tests.infra.deploy import image, stacks
from tests.support.programs import eventually
from tests.support.stack import fetch

pytestmark = pytest.mark.timeout(1200)  # the first test builds the image

PASSWORDS = ("kafka-admin", "kafka-customs", "kafka-security", "clickhouse-writer", "clickhouse-analyst")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if os.environ.get("CUSTOMS_TEST_DOCKER"):
        stack = stacks.Docker()
    else:
        stacks.model()
        stack = stacks.Local(tmp_path_factory.mktemp("stack"), image.build(tmp_path_factory.mktemp("image")))
    with stack:
        stack.up()
        eventually(
            lambda: "trifecta" in stack.exec("console", "customs", "alerts"), what="the demo's traffic"
        )
        yield stack


def password(stack, name):
    return stack.run("secrets", name).splitlines()[-1]  # Docker may first report on the build


def kafka_account(stack, user):
    return {
        "bootstrap_servers": stack.published("kafka"),
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_plain_username": user,
        "sasl_plain_password": password(stack, f"kafka-{user}"),
    }


def query(stack, account, sql):
    credentials = f"{account}:{password(stack, f'clickhouse-{account}')}"
    headers = {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}
    return fetch(f"http://{stack.published('clickhouse')}/", "POST", sql.encode(), headers)


def customs(stack, *arguments):
    return stack.exec("processors", "customs", *arguments)


def test_the_demos_calls_are_decided_stored_and_verified(stack):
    assert "shipped" in stack.logs("demo") and "maria.lind@" not in stack.logs("demo")

    def decisions():
        rows = customs(stack, "audit", "calls", "--person", "alice", "--format", "jsonl").splitlines()
        return {json.loads(row)["decision"] for row in rows}

    eventually(lambda: decisions() == {"pass", "modify", "redact", "block"})
    customs(stack, "audit", "verify")
    assert "scripted-model" in customs(stack, "audit", "lineage", "--person", "alice")
    assert "support-bot" in customs(stack, "sql", "SELECT DISTINCT agent FROM calls")


def test_the_gateway_the_console_and_the_metrics_answer_the_host(stack):
    refused = fetch(f"http://{stack.published('gateway')}/crm/mcp", "POST", b"{}")
    assert 400 <= refused.status < 421
    link = urlsplit(re.search(r"http://\S+", stack.exec("console", "customs", "console", "--link"))[0])
    assert link.netloc == stack.published("console")
    browser = urllib.request.build_opener(
        urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({})
    )
    browser.open(link.geturl())
    assert b"support-bot" in browser.open(f"http://{link.netloc}/calls").read()
    metrics = fetch(f"http://{link.netloc}/metrics").body
    assert b"customs_calls_total{" in metrics and b'customs_stage_entries_total{stage="ledger"}' in metrics


def test_a_user_with_no_name_operates_under_a_read_only_root(stack):
    stack.exec("gateway", "python", "-c", "import os, pwd; pwd.getpwuid(os.getuid())", code=1)
    stack.exec("gateway", "mkdir", "/var/lib/customs/more", code=1)
    customs(stack, "agents", "suspend", "inbox-bot")
    customs(stack, "tools", "quarantine", "desk", "search_docs")
    customs(stack, "tools", "approve", "desk", "translate")
    stack.exec("gateway", "customs", "launch", "--", "true", code=1)
    operators = "SELECT count() FROM customs.events WHERE person LIKE '10001@%'"
    eventually(lambda: int(query(stack, "writer", operators).body) >= 4, what="the four records")


def test_the_image_holds_no_tracing_sdk_and_no_embedded_store(stack):
    listing = "from importlib.metadata import distributions; print(*(d.name for d in distributions()))"
    installed = set(stack.exec("gateway", "python", "-c", listing).split())
    assert "aiohttp" in installed and not installed & {"opentelemetry-sdk", "requests", "chdb", "pandas"}


async def test_the_security_team_reads_the_alert_topics_and_nothing_else(stack):
    account = kafka_account(stack, "security")
    reading = {"auto_offset_reset": "earliest", **account}
    async with AIOKafkaConsumer("customs.alerts.security", group_id="security-siem", **reading) as consumer:
        assert json.loads((await consumer.getone()).value)["class_uid"] == 2004
        await consumer.commit()
        assert await consumer.topics() == {"customs.alerts.security", "customs.alerts.pipeline"}
    for topic in (Topic.EVENTS, Topic.CONTROL, Topic.CHECKPOINTS):
        with pytest.raises(errors.TopicAuthorizationFailedError):
            await read_one(f"customs.{topic}", **reading)
    with pytest.raises(errors.GroupAuthorizationFailedError):
        await read_one("customs.alerts.security", group_id="customs.webhook", **reading)
    async with AIOKafkaProducer(**account) as producer:
        with pytest.raises(errors.TopicAuthorizationFailedError):
            await producer.send_and_wait("customs.alerts.security", b"{}")
    admin = AIOKafkaAdminClient(**account)
    await admin.start()
    try:
        created = await admin.create_topics([NewTopic("customs.alerts.more", 1, 1)])
        deleted = await admin.delete_topics(["customs.alerts.security"])
    finally:
        await admin.close()
    assert created.topic_errors[0][1] == errors.TopicAuthorizationFailedError.errno
    assert deleted.topic_error_codes[0][1] == errors.TopicAuthorizationFailedError.errno


async def read_one(topic, **options):
    consumer = AIOKafkaConsumer(topic, **options)
    try:
        await consumer.start()
        return await consumer.getone()
    finally:
        await consumer.stop()


@pytest.mark.parametrize("user", ["customs", "admin"])
async def test_no_other_kafka_account_signs_in_from_the_host(stack, user):
    with pytest.raises(errors.KafkaConnectionError):
        await read_one("customs.events", **kafka_account(stack, user))


def test_the_writer_erases_and_reaches_nothing_outside_its_database(stack):
    bodies = "SELECT count() FROM customs.bodies WHERE person = 'alice'"
    eventually(lambda: int(query(stack, "writer", bodies).body))
    customs(stack, "audit", "erase", "--person", "alice", "--yes")
    assert int(query(stack, "writer", bodies).body) == 0
    customs(stack, "audit", "verify")
    for sql in ("CREATE DATABASE other", "CREATE USER other"):
        assert b"ACCESS_DENIED" in query(stack, "writer", sql).body, sql


def test_passwords_differ_outlast_a_second_start_and_stay_out_of_the_logs(stack):
    first = [password(stack, name) for name in PASSWORDS]
    stack.run("secrets")
    assert [password(stack, name) for name in PASSWORDS] == first
    assert len(set(first)) == len(PASSWORDS) and min(map(len, first)) >= 32
    assert stack.exec("gateway", "ls", "/run/secrets").split() == [
        "clickhouse-writer",
        "kafka-customs",
        "postgres-customs",
    ]
    services = ("secrets", "kafka", "kafka-acls", "clickhouse", "gateway", "processors", "console", "demo")
    logs = "".join(map(stack.logs, services))
    assert not any(each in logs for each in first)
    stack.run("secrets", "no-such-account", code=2)


def test_the_analyst_reads_every_view_but_no_body_and_writes_nothing(stack):
    with stack.clickhouse_for("analyst"):
        for view in ("calls", "events", "spans", "chains", "lineage", "triaged_alerts"):
            assert int(query(stack, "analyst", f"SELECT count() FROM customs.{view}").body) > 0, view
        for sql in (
            "SELECT body FROM customs.bodies",
            "INSERT INTO customs.erasures VALUES ('x')",
            "ALTER TABLE customs.records DELETE WHERE 1",
        ):
            assert re.search(b"ACCESS_DENIED|READONLY", query(stack, "analyst", sql).body), sql
        assert fetch(f"http://{stack.published('clickhouse')}/", "POST", b"SELECT 1").status in (401, 403)
