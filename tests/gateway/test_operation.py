"""The gateway as a process: reloads, TLS, floods, workers, reports and what it loads."""

import asyncio
import json
import os
import re
import signal
import socket
import ssl

import psutil
import pytest
import trustme

from schemas.config import HostPort
from tests.gateway.test_streams import LISTEN, event, hanging, next_message
from tests.support.programs import eventually, listening
from tests.support.stack import EVERYTHING, Stack, connect, fetch
from tests.support.upstream import Upstream


def routes(upstream, grant=EVERYTHING, **more):
    return {"crm": {"upstream": upstream.url, "agents": {"bot": grant} if grant else {}, **more}}


def test_a_reload_keeps_connections_and_a_bad_file_keeps_the_policy(tmp_path, upstream):
    stack = Stack(
        tmp_path,
        routes=routes(upstream, {"tools": ["a"]}, credential={"type": "static", "value": "hunter22"}),
    )
    upstream.answers["subscriptions/listen"] = hanging(event("notifications/subscriptions/acknowledged"))
    with stack.running("gateway"), connect(*stack.request("subscriptions/listen", LISTEN)) as stream:
        assert next_message(stream)
        stack.configure(routes=routes(upstream, {"tools": ["b", *(f"filler_{n}" for n in range(20_000))]}))
        eventually(lambda: "result" in stack.call("b").json)
        version = stack.last_call()["policy_version"]
        stack.configure(rootes={})
        eventually(lambda: "did you mean routes?" in stack.log.read_text())
        assert stack.call("b").result and stack.call("a").error
        assert "customs_open_calls 1.0" in eventually(lambda: fetch(f"{stack.admin}/metrics").body.decode())
    texts = [e["body"]["payload"] for e in stack.events("policy") if e["record"]["policy_version"] == version]
    assert len(json.loads("".join(texts))["routes"]["crm"]["agents"]["bot"]["tools"]) == 20_001
    assert "hunter22" not in json.dumps(stack.events())


def test_tls_is_terminated_and_the_upstream_gets_a_client_certificate(tmp_path):
    authority, theirs = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(theirs)
    theirs.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "ours.pem")
    with Upstream().running(tls=theirs) as upstream:
        served = routes(upstream, tls={"ca_file": "ca.pem", "cert_file": "ours.pem"})
        served["untrusting"] = routes(upstream)["crm"]
        stack = Stack(tmp_path, routes=served, tls={"cert_file": "ours.pem", "key_file": "ours.pem"})
        stack.context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        with stack.running("gateway"):
            assert stack.call("echo").result
            assert "TLS" in stack.call("echo", route="untrusting").error["message"]


def test_a_flood_without_tokens_is_counted_and_verified_callers_are_served(tmp_path, upstream):
    stack = Stack(tmp_path, routes=routes(upstream))
    with stack.running("gateway"):
        assert {stack.call("echo", token="x").status for _ in range(400)} == {401}
        assert stack.call("echo").result
    rows = [e for e in stack.events("call") if e["record"].get("rule") == "token.malformed"]
    counts = [e["record"] for e in stack.events("refusals")]
    assert 100 <= len(rows) < 400 and len(rows) + sum(record["count"] for record in counts) == 400
    assert {(record["route"], record["rule"]) for record in counts} == {("crm", "token.malformed")}


def test_open_calls_and_findings_have_limits_that_name_themselves(tmp_path, upstream):
    stack = Stack(tmp_path, routes=routes(upstream), limits={"open_calls": 1, "findings": 2})
    upstream.answers["slow"] = hanging(event("notifications/message", data="started"))
    upstream.answers["dense"] = {"to": ["a@corp.example", "b@corp.example", "c@corp.example"]}
    with stack.running("gateway"):
        dense = stack.call("dense")
        assert "limits.findings" in dense.error["message"]
        assert (dense.status, stack.last_call()["outcome"]) == (502, "invalid")
        with socket.create_connection(HostPort.parse(stack.settings["listen"])) as stranger:
            stranger.sendall(b"POST /crm/mcp HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
            assert stack.call("echo").status == 200
        with connect(*stack.request("tools/call", {"name": "slow"})) as stream:
            next_message(stream)
            answer = stack.call("echo")
            assert answer.status == 503 and "limits.open_calls" in answer.error["message"]
            assert stack.last_call()["rule"] == "limit.open_calls"


def test_a_quarantine_ends_a_call_in_progress_and_a_stop_says_why_it_ended_one(tmp_path, upstream):
    async def chatty(received):
        stream = await received.stream()
        while True:
            await stream.write(event("notifications/progress", progressToken=1, progress=1))
            await asyncio.sleep(0.1)

    stack = Stack(tmp_path, routes=routes(upstream), limits={"drain_seconds": 0.1})
    upstream.answers["a"] = upstream.answers["b"] = chatty
    with stack.running("gateway") as process:
        with connect(*stack.request("tools/call", {"name": "a"})) as stream:
            stack.customs("tools", "quarantine", "crm", "a")
            assert b"in quarantine" in stream.read()
        with connect(*stack.request("tools/call", {"name": "b"})):
            process.terminate()
            assert process.wait(30) == 0
    assert stack.last_call()["reason"] == "the gateway stopped"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_up_leaves_no_process_behind_and_starts_again(tmp_path, upstream, ending):
    stack = Stack(tmp_path, routes=routes(upstream), workers=2)
    with stack.running() as process:
        assert all(stack.call("echo").result for _ in range(10))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        assert process.wait(60) == (0 if ending == signal.SIGINT else -9)
        eventually(lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children))
    assert len(children) >= 3 and not listening(int(stack.base.rpartition(":")[2]))
    with stack.running():
        assert stack.call("echo").result
        assert len(stack.rows(count=11)) == 11
    stack.customs("audit", "verify")


def test_a_report_is_masked_and_belongs_to_its_tokens_person(stack):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": "to ana@corp.example",
        "enduser.id": "boss",
    }
    span = {
        "traceId": "ab" * 16,
        "spanId": "cd" * 8,
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span, {"name": "GET /"}]}]}]}).encode()

    def report(token, body=body):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        return fetch(f"{stack.base}/v1/traces", "POST", body, headers).status

    assert [report("x"), report(stack.token(agent="stranger")), report(stack.token(), b"[")] == [
        401,
        403,
        400,
    ]
    assert report(stack.token()) == 200
    (reported,) = stack.events("model")
    assert [reported["record"][name] for name in ("person", "agent", "trace_id")] == [
        "person-1",
        "bot",
        "ab" * 16,
    ]
    assert "ana@" not in json.dumps(reported)


def test_the_gateway_loads_neither_faust_nor_clickhouse_nor_a_model(tmp_path, upstream):
    stack = Stack(tmp_path, routes=routes(upstream))
    upstream.answers["echo"] = {"to": "ana@corp.example"}
    with stack.running("gateway", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}):
        assert "CUSTOMS" in stack.call("echo").result["to"]
    loaded = set(re.findall(r"^import time:.*\| +(\w+)", stack.log.read_text(), re.MULTILINE))
    assert {"aiohttp", "hyperscan"} <= loaded
    assert not loaded & {"faust", "chdb", "clickhouse_connect", "onnxruntime", "torch", "spacy", "processors"}
    assert not loaded & {"authlib", "jinja2", "asyncpg"}, "these wait until a person or the state needs them"
