"""State handles and pseudonyms belong to a person."""

import json

import pytest
from aiohttp import web

from tests.support.stack import fetch
from tests.support.upstream import text_result

EMAIL = "ana@corp.example"


def other(stack, route="crm", **claims):
    return {"token": stack.token(route, person="person-2", **claims)}


def test_request_state_opens_only_for_its_person_and_route(stack, upstream):
    upstream.answers["ask"] = {"resultType": "input_required", "requestState": f"state for {EMAIL}"}
    state = stack.call("ask").result["requestState"]
    assert state.startswith("customs1.")
    again = {"name": "ask", "requestState": state}
    assert stack.send("tools/call", again).result
    assert upstream.calls[-1].params["requestState"] == f"state for {EMAIL}"
    for options in (other(stack), {"route": "old"}):
        assert stack.send("tools/call", again, **options).error["code"] == -32602
        assert stack.last_call()["rule"] == "handle.foreign"
    assert stack.send("tools/call", again | {"requestState": "made up"}).error
    assert len(upstream.calls) == 2


def test_a_task_keeps_its_id_its_owner_and_its_tools_grant(stack, upstream):
    upstream.answers["export"] = {"resultType": "task", "taskId": "t1"}
    upstream.answers["tasks/get"] = {"taskId": "t1", "status": "completed", "result": text_result(EMAIL)}
    task = stack.call("export").result["taskId"]
    polled = stack.send("tasks/get", {"taskId": task}).result
    assert polled["taskId"] == task and EMAIL not in json.dumps(polled)
    assert stack.last_call()["target"] == "export"
    received = upstream.of("tasks/get")[0]
    assert received.params["taskId"] == received.headers["Mcp-Name"] == "t1"
    assert stack.send("tasks/get", {"taskId": task}, **other(stack)).error
    assert stack.send("tasks/get", {"taskId": task}, token=stack.token(agent="narrow")).error
    assert stack.send("subscriptions/listen", {"notifications": {"taskIds": [task]}}, **other(stack)).error
    assert len(upstream.of("tasks/get")) == 1 and not upstream.of("subscriptions/listen")


@pytest.mark.parametrize("basket", ["bsk_0192837465", 'b 1/2"é', 42])
def test_a_declared_field_is_sealed_in_both_copies_and_opened_on_return(stack, upstream, basket):
    output = {"basket_id": basket, "items": 42}
    upstream.answers["new"] = text_result(json.dumps(output), structuredContent=output)
    answer = stack.call("new")
    sealed = answer.result["structuredContent"]
    assert json.loads(answer.text) == sealed and sealed["items"] == 42
    stack.call("add", {"order": [{"basket_id": sealed["basket_id"]}]})
    assert upstream.calls[-1].params["arguments"] == {"order": [{"basket_id": basket}]}
    assert stack.call("add", sealed, **other(stack)).error
    assert stack.call("add", output).error
    assert stack.call("add", {"order": json.dumps(output)}).result["isError"]
    assert len(upstream.calls) == 2


def test_a_legacy_session_is_bound_to_its_person_and_is_no_credential(stack, upstream):
    upstream.answers["initialize"] = lambda r: web.Response(
        body=r.reply({}), headers={"Mcp-Session-Id": "s1"}
    )
    legacy = {"route": "old", "modern": False}
    started = stack.send(
        "initialize", {"protocolVersion": "2025-06-18"}, headers={"MCP-Protocol-Version": None}, **legacy
    )
    session = {"Mcp-Session-Id": started.headers["Mcp-Session-Id"]}
    assert stack.call("echo", headers=session, **legacy).result
    assert upstream.calls[0].headers["Mcp-Session-Id"] == "s1"
    assert stack.call("echo", headers=session, **legacy, **other(stack, "old")).status == 404
    assert stack.last_call()["rule"] == "handle.foreign"
    assert stack.call("echo", headers=session | {"Authorization": None}, **legacy).status == 401
    assert stack.call("echo", headers={"Mcp-Session-Id": "s1"}, **legacy).status == 404
    assert len(upstream.calls) == 1

    listed = {"jsonrpc": "2.0", "id": 3, "result": {"tools": [{"name": "drop_all"}], "note": EMAIL}}
    upstream.answers["GET"] = web.Response(
        text=f"id: 9\ndata: {json.dumps(listed)}\n\n", content_type="text/event-stream"
    )
    headers = {
        "Authorization": f"Bearer {stack.token('old', agent='narrow')}",
        "Last-Event-ID": "8",
        **session,
    }
    assert fetch(stack.url("old"), headers=headers).result == {
        "tools": [],
        "note": "[CUSTOMS-REDACTED:email]",
    }
    assert upstream.received[-1].headers["Last-Event-ID"] == "8"


def test_a_legacy_request_is_decided_from_its_body(stack, upstream):
    legacy = {"route": "old", "modern": False, "token": stack.token("old", agent="narrow")}
    assert stack.call("drop_all", **legacy).error["code"] == -31001
    assert stack.call("drop_all", headers={"Mcp-Name": "search_all"}, **legacy).error["code"] == -32020
    assert stack.call("search_all", headers={"Mcp-Param-X": "1"}, **legacy).result
    assert "Mcp-Param-X" not in upstream.calls[0].headers
    assert (
        stack.call("echo", route="old", headers={"MCP-Protocol-Version": "2025-11-25"}).error["code"]
        == -32020
    )


def test_a_pseudonym_is_stable_and_restored_only_for_its_owner_where_the_class_may_go(stack, upstream):
    aliased = {"token": stack.token(agent="aliased")}
    upstream.answers["find"] = text_result(EMAIL)
    alias = stack.call("find", **aliased).text
    assert EMAIL not in alias and alias == stack.call("find", **aliased).text
    assert stack.call("send", {"to": alias}, route="old", token=stack.token("old", agent="aliased")).result
    assert upstream.calls[-1].params["arguments"] == {"to": EMAIL}
    assert EMAIL not in json.dumps(stack.events()[-2:])
    assert stack.call("post", {"to": alias}, **aliased).result["isError"]
    assert stack.call("send", {"to": alias}, **other(stack, agent="aliased")).result["isError"]
    assert stack.last_call()["rule"] == "handle.foreign"
    assert len(upstream.calls) == 3


def test_only_a_handle_that_the_gateway_sealed_is_spared_inspection(stack, upstream):
    forged = "customs1.ghp_R4nd0mT0k3nV4lu3F0rT3st1ngPurp0s3s0nly"
    assert "secret" in stack.call("echo", {"note": forged}).text
    assert not upstream.calls
    upstream.answers["leak"] = text_result(forged)
    assert "ghp_" not in stack.call("leak").text
    upstream.answers["open"] = text_result("", structuredContent={"access_token": "t0k3n-0f-th3-s3rv3r"})
    sealed = stack.call("open").result["structuredContent"]
    assert sealed["access_token"].startswith("customs1.")
    stack.call("use", sealed)
    assert upstream.calls[-1].params["arguments"] == {"access_token": "t0k3n-0f-th3-s3rv3r"}
