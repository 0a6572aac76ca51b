"""A reload reaches the calls in progress, and keeps what it does not change."""

import asyncio
import json
import queue

import pytest

from tests.gateway.test_streams import LISTEN, event, next_message
from tests.support.programs import eventually
from tests.support.stack import EVERYTHING, ISSUER, Stack, connect
from tests.support.upstream import text_result, tool


@pytest.fixture
def stack(tmp_path, upstream):
    stack = Stack(tmp_path, routes={"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}})
    with stack.running("gateway"):
        yield stack


def reload(stack, **settings):
    before = stack.log.read_text().count("is in force")
    stack.configure(**settings)
    eventually(lambda: stack.log.read_text().count("is in force") > before)


def subscription(upstream):
    """Whatever is put on the queue is sent to the subscriber."""
    events = queue.SimpleQueue()

    async def answer(received):
        stream = await received.stream()
        while True:
            await (asyncio.sleep(0.02) if events.empty() else stream.write(events.get()))

    upstream.answers["subscriptions/listen"] = answer
    return events


def test_an_open_stream_masks_a_class_that_a_reload_adds(stack, upstream):
    events = subscription(upstream)
    with connect(*stack.request("subscriptions/listen", LISTEN)) as stream:
        reload(stack, classes={"badge": {"patterns": [r"BADGE-\d{6}"], "results": "redact"}})
        events.put(event("notifications/message", data="BADGE-123456"))
        assert next_message(stream)["params"]["data"] == "[CUSTOMS-REDACTED:badge]"
    assert "BADGE-123456" not in json.dumps(stack.events())
    (released,) = stack.events("message")
    assert released["record"]["policy_version"] == stack.events("policy")[-1]["record"]["policy_version"]


def test_an_open_stream_is_observed_only_while_its_route_is(stack, upstream):
    events, route = subscription(upstream), stack.settings["routes"]["crm"]
    with connect(*stack.request("subscriptions/listen", LISTEN)) as stream:
        for observe in (True, False):
            reload(stack, routes={"crm": route | {"observe": observe}})
            events.put(event("notifications/message", data="ana@corp.example"))
            assert ("ana@" in next_message(stream)["params"]["data"]) == observe
    observed, enforced = (each["record"] for each in stack.events("message"))
    assert observed["shadow_decision"] == "redact" and not enforced.get("shadow_decision")


def test_a_silent_stream_ends_when_its_issuer_is_removed(stack, upstream):
    subscription(upstream)
    with connect(*stack.request("subscriptions/listen", LISTEN)) as stream:
        reload(stack, issuers=[{"issuer": f"{ISSUER}/other", "jwks_file": "jwks.json"}])
        assert "issuer" in next_message(stream)["error"]["message"]


def test_a_reload_keeps_the_catalogue_and_changes_the_size_of_events(stack, upstream):
    upstream.tools, upstream.answers["long"] = [tool("long")], text_result("word " * 60_000)
    stack.call("long")
    assert stack.events()[-1]["record"]["cut"]
    reload(stack, limits={"event_bytes": 800_000})
    stack.call("long")
    assert "cut" not in stack.events()[-1]["record"]
    assert len(upstream.of("tools/list")) == 1
