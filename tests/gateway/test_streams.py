"""Streams are relayed event by event, and end when they should."""

import asyncio
import json
import threading
import time

from tests.support.programs import eventually
from tests.support.stack import connect
from tests.support.upstream import text_result

LISTEN = {"notifications": {"toolsListChanged": True}}


def event(method, **params):
    return b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode()


def next_message(response):
    return json.loads(next(line for line in response if line.startswith(b"data:"))[5:])


def hanging(*events, left=None, **options):
    async def answer(received):
        stream = await received.stream(**options)
        await stream.write(b"".join(events))
        try:
            await asyncio.sleep(600)
        finally:
            if left:
                left.set()

    return answer


def test_notifications_are_masked_recorded_and_released_before_the_reply(stack, upstream):
    left = threading.Event()
    bare = event("notifications/progress", progressToken=1, progress=1)
    upstream.answers["slow"] = hanging(
        bare, event("notifications/message", data="ana@corp.example"), left=left
    )
    with connect(*stack.request("tools/call", {"name": "slow"})) as response:
        assert response.headers["X-Accel-Buffering"] == "no"
        assert next_message(response)["params"]["progress"] == 1
        assert next_message(response)["params"]["data"] == "[CUSTOMS-REDACTED:email]"
        assert [(e["record"]["kind"], e["record"]["n"]) for e in stack.events()[-2:]] == [
            ("call", 0),
            ("message", 1),
        ]
    assert left.wait(30), "a caller's disconnect must cancel the upstream request"
    eventually(lambda: stack.last_call().get("outcome") == "cancelled")


def test_news_of_a_forbidden_resource_is_withheld(stack, upstream):
    news = [event("notifications/resources/updated", uri=uri) for uri in ("crm://hr/pay", "crm://docs/a")]
    upstream.answers["subscriptions/listen"] = hanging(*news)
    with connect(
        *stack.request("subscriptions/listen", LISTEN, token=stack.token(agent="narrow"))
    ) as response:
        assert next_message(response)["params"]["uri"] == "crm://docs/a"


def test_what_clients_ignore_in_a_stream_carries_nothing_across(stack, upstream):
    async def answer(received):
        stream = await received.stream()
        await stream.write(
            b": ana@corp.example\n\nevent: note\ndata: ana@corp.example\n\ndata: ana@corp.example\n\n"
        )
        await stream.write(b"x: ana@corp.example\ndata: %b\n\n" % received.reply(text_result("done")))
        return stream

    upstream.answers["echo"] = answer
    got = stack.call("echo")
    assert got.text == "done" and b"ana@" not in got.body


def test_a_slow_reader_slows_its_own_upstream(stack, upstream):
    written, filler = [], event("notifications/message", data="word " * 20_000)

    async def flood(received):
        stream = await received.stream()
        while len(written) < 2000:
            written.append(await stream.write(filler))
        return stream

    def stalled():
        before = len(written)
        time.sleep(1)
        return before and before == len(written)

    upstream.answers["flood"] = flood
    with connect(*stack.request("tools/call", {"name": "flood"})):
        eventually(stalled)
        assert len(written) < 1000
        assert stack.call("echo").result
