"""What happens as time passes, in a gateway whose clock the test moves."""

import time
from asyncio import to_thread

import pytest

from gateway.app import running
from infra.config_file import load_config
from tests.gateway.test_streams import LISTEN, event, hanging, next_message
from tests.support.clock import MovableClock
from tests.support.stack import EVERYTHING, Stack, connect
from tests.support.upstream import Upstream


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture
def upstream():
    with Upstream().running() as upstream:
        yield upstream


@pytest.fixture
async def stack(tmp_path, upstream, clock):
    limited = {**EVERYTHING, "tools": {"*": {}, "rare": {"rate_limits": [{"calls": 1, "seconds": 600}]}}}
    route = {"upstream": upstream.url, "agents": {"bot": limited}}
    stack = Stack(tmp_path, routes={"crm": route, "old": route})
    async with running(stack.path, load_config(stack.path), clock=clock):
        yield stack


async def test_a_cached_token_is_still_held_to_its_audience_and_expiry(stack, clock):
    token = stack.token(aud=["x", stack.url().replace("http", "HTTP")])
    assert (await to_thread(stack.call, "echo", token=token)).status == 200
    assert (await to_thread(stack.call, "echo", token=token, route="old")).status == 401
    clock.advance(3600)
    assert (await to_thread(stack.call, "echo", token=token)).status == 401


async def test_a_subscription_ends_when_its_token_expires(stack, upstream, clock):
    upstream.answers["subscriptions/listen"] = hanging(event("notifications/subscriptions/acknowledged"))
    with await to_thread(connect, *stack.request("subscriptions/listen", LISTEN)) as stream:
        assert "acknowledged" in (await to_thread(next_message, stream))["method"]
        clock.advance(3600)
        assert "expired" in (await to_thread(next_message, stream))["error"]["message"]
        assert not (await to_thread(stream.read)).strip()


async def test_a_subscription_that_never_begins_ends_with_its_token(stack, upstream, clock):
    def late(received):
        clock.advance(3600)
        return hanging(b" ", content_type="application/json")(received)

    upstream.answers["subscriptions/listen"] = late
    assert (await to_thread(stack.send, "subscriptions/listen")).status == 504


async def test_a_rate_limit_refills(stack, clock):
    token = stack.token(exp=time.time() + 3600)
    assert [(await to_thread(stack.call, "rare", token=token)).status for _ in range(2)] == [200, 429]
    clock.advance(600)
    assert (await to_thread(stack.call, "rare", token=token)).status == 200
