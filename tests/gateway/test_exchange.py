"""The order of things in one call, as a conversation of messages with no socket."""

import pytest

from gateway.inspection.inspector import Inspector
from schemas.control import Control
from schemas.log import Topic
from tests.support.conversation import Conversation
from tests.support.stack import EVERYTHING
from tests.support.upstream import text_result, tool

ECHO = {"name": "echo"}
LISTED, DONE = {"result": {"tools": [tool("echo")]}}, {"result": text_result("done")}
PROGRESS = {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}
NOTE = {"method": "notifications/message", "params": {"data": "ask ana@corp.example"}}


@pytest.fixture
async def talk(tmp_path):
    """Its one tool is pinned already."""
    talk = Conversation(tmp_path, agents={"bot": EVERYTHING})
    await talk.call("tools/list", replies=[LISTED])
    talk.transcript.clear()
    return talk


async def test_a_first_call_fetches_and_pins_its_tool_on_the_record(tmp_path):
    talk = Conversation(tmp_path, agents={"bot": EVERYTHING})
    await talk.call("tools/call", ECHO, replies=[LISTED, DONE])
    assert talk.summary() == [
        "recorded upstream",
        "forwarded tools/list",
        "recorded definition",
        "recorded call",
        "forwarded tools/call",
        "recorded close",
        "released result",
    ]


async def test_each_streamed_message_with_content_is_recorded_before_it_is_released(talk):
    await talk.call("tools/call", ECHO, replies=[[PROGRESS, NOTE, DONE]])
    assert talk.summary()[2:] == [
        "released notifications/progress",
        "recorded message",
        "released notifications/message",
        "recorded close",
        "released result",
    ]
    assert "ana@" not in str(talk.transcript)
    assert [event["record"]["n"] for step, event in talk.transcript if step == "recorded"] == [0, 1, 2]


async def test_a_refused_call_has_one_event_and_never_reaches_the_server(talk):
    await talk.call("tools/call", ECHO | {"arguments": {"to": "ana@corp.example"}})
    assert talk.summary() == ["recorded call", "released result"]


@pytest.mark.parametrize(("kind", "forwarded"), [(b'"kind":"call"', False), (b'"kind":"close"', True)])
async def test_nothing_crosses_whose_event_cannot_be_written(talk, kind, forwarded):
    talk.refuses = lambda _, value: kind in value
    assert (await talk.call("tools/call", ECHO, replies=[DONE])).status == 503
    assert ("forwarded tools/call" in talk.summary()) == forwarded
    assert "released result" not in talk.summary()


async def test_a_suspension_between_two_events_withholds_the_second(talk):
    def suspend():
        return talk.registry.control.publish(Control.decision("suspension", "bot", active=True, reason=""))

    await talk.call("tools/call", ECHO, replies=[[PROGRESS, suspend, DONE]])
    assert talk.summary()[2:] == ["released notifications/progress", "recorded close", "released error"]
    assert talk.transcript[-2][1]["record"]["rule"] == "agent.suspended"


async def test_a_pin_whose_write_fails_is_not_in_force_and_is_written_later(tmp_path):
    talk, pin = Conversation(tmp_path, agents={"bot": EVERYTHING}), ("pin", "crm", "echo", "")
    talk.refuses = lambda topic, _: topic == Topic.CONTROL
    assert (await talk.call("tools/list", replies=[LISTED])).status == 503
    assert talk.registry.control.get(pin) is None
    talk.refuses = lambda topic, _: False
    assert (await talk.call("tools/list", replies=[LISTED])).status == 200
    assert talk.registry.control.get(pin)


async def test_our_own_fault_is_not_blamed_on_the_server(talk, monkeypatch, caplog):
    inspect = Inspector.inspect

    def broken(self, raw, value, kind, *more):
        return len(None) if kind == "result" else inspect(self, raw, value, kind, *more)

    monkeypatch.setattr(Inspector, "inspect", broken)
    assert (await talk.call("tools/call", ECHO, replies=[DONE])).status == 500
    assert talk.transcript[-2][1]["record"]["rule"] == "gateway.fault" and "TypeError" in caplog.text
