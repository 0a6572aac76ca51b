"""The official client, someone else's server, and the whole pipeline behind the gateway."""

import asyncio
import json

import pytest

from infra.config_file import load_config
from infra.store import open_store
from schemas.log import Topic
from tests.support.kafka import kafka_settings, messages
from tests.support.programs import eventually
from tests.support.servers import python_client, third_party
from tests.support.stack import Stack

SENSITIVE = ["ana.ruiz@corp.example", "4111111111111111", "li.wei@corp.example", "5500 0055 5555 5559"]
CUSTOMERS = "CREATE TABLE customers AS FROM (VALUES (1, '{}', '{}'), (2, '{}', '{}')) AS t(id, email, card)"


async def query(url, token, sql):
    async with python_client(url, token) as client:
        await client.list_tools()
        return await client.call_tool("execute_query", {"sql": sql})


@pytest.mark.parametrize("log", ["journal", "kafka"])
def test_a_customer_query_is_masked_recorded_chained_and_verified(tmp_path, log):
    kafka = kafka_settings() if log == "kafka" else None
    with third_party("motherduck", tmp_path) as url:
        asyncio.run(query(url, None, CUSTOMERS.format(*SENSITIVE)))
        route = {
            "upstream": url,
            "agents": {"bot": {"tools": ["execute_query"], "results": {"pii": "redact"}}},
        }
        stack = Stack(tmp_path / "customs", routes={"crm": route}, kafka=kafka)
        token = stack.token()
        with stack.running():
            result = asyncio.run(query(stack.url(), token, "SELECT * FROM customers"))
            refused = asyncio.run(query(stack.url(), token, f"FROM customers WHERE email = '{SENSITIVE[0]}'"))
            calls = [row for row in stack.rows(count=6) if row["method"] == "tools/call"]
            assert "OK" in stack.customs("audit", "verify").stdout
            eventually(lambda: "arguments.email" in stack.customs("alerts").stdout)

    masks = ["[CUSTOMS-REDACTED:email]", "[CUSTOMS-REDACTED:credit_card]"]
    assert json.loads(result.content[0].text)["rows"] == [[1, *masks], [2, *masks]]
    assert refused.is_error
    assert [(row["person"], row["agent"], row["server"]) for row in calls] == [
        ("person-1", "bot", stack.url())
    ] * 2
    assert [(row["argument_classes"], row["result_classes"], row["decision"]) for row in calls] == [
        ([], ["credit_card", "email"], "redact"),
        (["email"], [], "block"),
    ]

    kept = [path.read_bytes() for path in stack.folder.rglob("*") if path.is_file()]
    if kafka:
        published = {topic: repr(messages(kafka, topic)) for topic in Topic}
        assert calls[1]["call_id"] in published[Topic.SECURITY_ALERTS]
        kept += [text.encode() for text in published.values()]
    with open_store(load_config(stack.path)) as store:
        kept += [
            repr(list(store.blocks(f"SELECT * FROM {table}", binary=True))).encode()
            for table in ("records", "bodies", "alerts")
        ]
        assert any(b"SELECT * FROM customers" in data for data in kept)
        assert not [
            value
            for value in (*SENSITIVE, token.rpartition(".")[2])
            for data in kept
            if value.encode() in data
        ]

    for row, change in zip(
        reversed(calls), ["UPDATE record = replace(record, 'block', 'pass')", "DELETE"], strict=True
    ):
        with open_store(load_config(stack.path)) as store:
            store.command(
                f"ALTER TABLE records {change} WHERE chain = {{chain:String}} AND seq = {{seq:UInt64}}",
                {"chain": row["chain"], "seq": row["seq"]},
            )
        printed = stack.customs("audit", "verify", code=1)
        assert (
            row["chain"] in printed.stdout + printed.stderr
            and f" {row['seq']}" in printed.stdout + printed.stderr
        )
