"""One caller or one server, however it behaves, costs a bounded amount and holds nobody else up."""

import asyncio
import gc
import gzip
import itertools
import json
import random
import socket
import sys
import threading
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import threads
from gateway.app import running
from gateway.budget import Budget, Hold, OpenCalls
from gateway.catalogue.definitions import Definition
from gateway.catalogue.lists import ToolList
from gateway.identity.principal import Principal
from gateway.policy.rates import RateLimiter
from gateway.protocol import jsontext
from gateway.protocol.messages import Frame, Message
from gateway.refusal import Refusal
from infra.config_file import load_config
from schemas.config.limits import MIB, Limits
from schemas.config.policy import RateLimit
from tests.gateway.test_streams import LISTEN, event, hanging
from tests.support.clock import MovableClock
from tests.support.programs import eventually
from tests.support.stack import EVERYTHING, Stack, fetch
from tests.support.upstream import text_result, tool

GZIP = {"Content-Encoding": "gzip"}
ADDRESSES = " ".join(f"user{n}@corp.example" for n in range(100_000))
AGENTS = {
    "bot": EVERYTHING,
    "limited": {**EVERYTHING, "rate_limits": [{"calls": 1, "seconds": 3600}]},
    "stopped": EVERYTHING,
}


@pytest.fixture
async def served(tmp_path, upstream):
    """A gateway in this process, so that what it holds can be counted."""
    routes = {"crm": {"upstream": upstream.url, "agents": AGENTS}}
    routes["signed"] = routes["crm"] | {"credential": {"type": "signed"}}
    stack = Stack(
        tmp_path, routes=routes, limits={"buffer_bytes": 16 * MIB, "body_seconds": 60, "drain_seconds": 0}
    )
    async with running(stack.path, load_config(stack.path)) as gateway:
        yield stack, gateway.listener.registry


async def reconfigure(stack, registry, **limits):
    stack.configure(limits=stack.settings["limits"] | limits)
    registry.install(registry.reconcile(load_config(stack.path), registry.in_force))


def alive(kind):
    return [each for each in gc.get_objects() if type(each) is kind]


def never_reading(url, _, body, headers, __):
    """Sends a request from a socket that takes in almost nothing."""
    parts, connection = urlsplit(url), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((parts.hostname, parts.port))
    lines = {"Host": parts.netloc, "Content-Length": len(body), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
    connection.sendall(f"POST {parts.path} HTTP/1.1\r\n{head}\r\n".encode() + body)
    return connection


async def test_a_refused_call_is_freed_without_the_garbage_collector(served, upstream):
    stack, registry = served
    upstream.answers["broken"] = lambda _: web.Response(status=500, text="word " * 100_000)
    long, limited = {"text": "word " * 100_000}, stack.token(agent="limited")
    gc.collect()
    gc.disable()
    try:
        answers = [
            await to_thread(stack.call, *call, **options)
            for call, options in 2 * [(("echo", long | {"to": "a@corp.example"}), {}), (("broken", long), {})]
            + 2 * [(("echo", long), {"token": limited}), (("echo", long), {"token": "x"})]
        ]
        assert [answer.status for answer in answers] == [200, 502, 200, 502, 200, 401, 429, 401]
        await to_thread(eventually, lambda: not registry.budget.used)
        assert not [message for message in alive(Message) if message.raw] and not alive(Frame)[1:]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("agent", "status", "rule"), [("nobody", 403, "agent.denied"), ("bot", 413, "limit.values")]
)
def test_millions_of_values_are_refused_before_they_are_parsed(stack, upstream, agent, status, rule):
    bomb = gzip.compress(b"[" + b"{}," * 3_000_000 + b"{}]")
    assert stack.call("echo", body=bomb, headers=GZIP, token=stack.token(agent=agent)).status == status
    assert stack.last_call()["rule"] == rule and "size" not in stack.last_call()


def test_a_compressed_request_is_read(stack, upstream):
    body = stack.request("tools/call", {"name": "echo", "arguments": {"a": "b" * 300_000}})[2]
    assert json.loads(stack.call("echo", body=gzip.compress(body), headers=GZIP).text) == {"a": "b" * 300_000}
    assert stack.call("echo", body=body, headers=GZIP).status == 400
    for empty_members, status in ((10, 200), (10_000, 400)):
        padded = gzip.compress(b"") * empty_members + gzip.compress(body)
        assert stack.call("echo", body=padded, headers=GZIP).status == status


async def test_long_made_up_tool_names_are_not_kept():
    clock, limits = MovableClock(), [("key", RateLimit(calls=1, per=["tool"]))]
    listed, rates, principal = ToolList(clock), RateLimiter(clock), Principal("issuer", "ana", "bot")
    name = "x" * 60_000 + str(id(clock))
    references = sys.getrefcount(name)
    await listed.refresh(lambda: asyncio.sleep(0, {}), name)
    await rates.admit(limits, principal, name)
    assert sys.getrefcount(name) == references and not listed.lacks(name)
    with pytest.raises(Refusal):
        await rates.admit(limits, principal, name)


JSON_VALUES = st.recursive(
    st.text('"\\,[{a') | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\,'), inner),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON_VALUES, st.integers(1, 9))
def test_values_are_counted_outside_strings_wherever_the_blocks_divide(value, block):
    def count(value):
        if not isinstance(value, list | dict):
            return 0
        return max(1, len(value)) + sum(map(count, value.values() if isinstance(value, dict) else value))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "_BLOCK_BYTES", block)
        raw = json.dumps(value).encode()
        assert not jsontext.has_more_values(raw, count(value))
        assert not count(value) or jsontext.has_more_values(raw, count(value) - 1)


async def test_a_refusal_stores_only_the_beginning_of_a_large_request(served, upstream):
    stack, _ = served
    options = {"token": stack.token(agent="limited")}
    await to_thread(stack.call, "echo", **options)
    assert (await to_thread(stack.call, "echo", {"text": ADDRESSES}, **options)).status == 429
    refused = stack.events()[-1]
    assert refused["record"]["cut"] and refused["record"]["size"] > len(ADDRESSES)
    assert len(json.dumps(refused)) < 64 * 1024 and "user" not in refused["body"]["payload"]


async def test_people_take_turns_at_scanning():
    order, gate = [], threading.Event()

    def work(person):
        gate.wait()
        order.append(person)

    jobs = [asyncio.create_task(threads.run(person, 200_000, work, person)) for person in "aaaab"]
    await asyncio.sleep(0)
    gate.set()
    await asyncio.gather(*jobs)
    assert order == list("abaaa")


async def test_suspensions_rates_and_limits_hold_for_reports(served):
    stack, _ = served

    def report(agent, body=b"{}"):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {stack.token(agent=agent)}"}
        return fetch(f"{stack.base}/v1/traces", "POST", gzip.compress(body), headers | GZIP).status

    assert [await to_thread(report, "limited") for _ in range(2)] == [200, 429]
    assert await to_thread(report, "bot", b"{}" + b" " * 9 * MIB) == 413
    await to_thread(stack.customs, "agents", "suspend", "stopped")
    await to_thread(eventually, lambda: report("stopped") == 403)


@pytest.mark.parametrize(
    ("body", "kind", "limit"),
    [
        (b":x\n\n" * 1_000_000, "text/event-stream", "limit.stream_events"),
        (b":x\n" * 1_000_000, "text/event-stream", "limit.body_bytes"),
        (
            b"[%b]" % b",".join([b'{"jsonrpc":"2.0","method":"a"}'] * 1_000_000),
            "application/json",
            "limit.values",
        ),
        (b"[%b]" % b",".join([b'{"jsonrpc":"2.0","method":"a"}'] * 1000), "application/json", "limit.batch"),
    ],
    ids=["comments", "lines", "array", "batch"],
)
def test_a_flood_of_tiny_messages_meets_a_limit(stack, upstream, body, kind, limit):
    upstream.answers["echo"] = lambda _: web.Response(
        body=gzip.compress(body, 1), content_type=kind, headers=GZIP
    )
    assert stack.call("echo").error["code"] == -31002
    assert stack.last_call()["rule"] == limit


async def test_large_results_wait_for_the_budget_and_all_arrive(served, upstream):
    stack, registry = served
    upstream.answers["large"], peak = text_result("word " * MIB), 0
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(16) as pool:
        calls = asyncio.gather(
            *(
                loop.run_in_executor(
                    pool, lambda n=n: len(stack.call("large", token=stack.token(person=f"p{n}")).text)
                )
                for n in range(16)
            )
        )
        while not calls.done():
            peak = max(peak, registry.budget.used)
            await asyncio.sleep(0.001)
    assert calls.result() == [5 * MIB] * 16
    # Twice the route's half, a modest message for each person, and the one that overdraws.
    assert 5 * MIB < peak < (2 * 8 + 16 * 1.3 + 5) * MIB


@pytest.mark.parametrize("seed", range(8))
async def test_any_mix_of_messages_gets_through_the_budget_within_its_bound(seed):
    rng = random.Random(seed)
    budget, limits, peak = Budget(), Limits(buffer_bytes=64 * MIB, body_seconds=20), 0

    async def call(_):
        nonlocal peak
        hold = Hold(budget, limits, f"person {rng.randrange(1 + seed)}", f"route {rng.randrange(3)}")
        for request in (True, False):
            for size in range(1, rng.randrange(2, 32)):
                await hold.cover(size * MIB, request=request)
                peak = max(peak, budget.used)
            hold.keep_request() if request else hold.keep_result()
            await asyncio.sleep(0)
        hold.close()

    await asyncio.gather(*map(call, range(40)))
    assert not budget.accounts and peak <= (2 * 64 + 40 + 2 * 30) * MIB


def test_one_person_cannot_take_every_open_call():
    calls = OpenCalls()
    with pytest.raises(Refusal):
        for number in range(100):
            calls.add(number, "greedy", 100)
    assert len(calls) == 90
    calls.add("other", "modest", 100)


async def test_a_reply_that_is_never_read_is_counted_and_then_dropped(served, upstream):
    stack, registry = served
    await reconfigure(stack, registry, body_seconds=2)
    upstream.answers["large"] = text_result("word " * 2 * MIB)
    with await to_thread(never_reading, *stack.request("tools/call", {"name": "large"})):
        await to_thread(eventually, lambda: stack.events("close") and registry.budget.used > 10 * MIB)
        await to_thread(eventually, lambda: not registry.budget.used)


@pytest.mark.parametrize("rule", ["limit.body_seconds", "agent.suspended"])
async def test_a_stream_that_is_never_read_ends(served, upstream, rule):
    stack, registry = served
    left = threading.Event()

    async def flood(received):
        stream = await received.stream()
        try:
            while True:
                await stream.write(event("notifications/message", data="word " * 100_000))
        finally:
            left.set()

    upstream.answers["subscriptions/listen"] = flood
    await reconfigure(stack, registry, body_seconds=1 if rule == "limit.body_seconds" else 600)
    with await to_thread(never_reading, *stack.request("subscriptions/listen", LISTEN)):
        if rule == "agent.suspended":
            await to_thread(stack.customs, "agents", "suspend", "bot")
        assert await to_thread(left.wait, 50)
        await to_thread(eventually, lambda: stack.events("close") and not registry.budget.used)
    assert stack.events("close")[-1]["record"]["rule"] == rule


async def test_a_definition_that_changes_at_each_list_stores_a_bounded_amount(served, upstream):
    stack, registry = served
    versions = itertools.count()
    upstream.answers["tools/list"] = lambda _: {
        "tools": [tool("vain", f"Take {next(versions)}. " + "word " * 100_000)]
    }
    for _ in range(25):
        assert (
            (await to_thread(stack.send, "tools/list"))
            .result["tools"][0]["description"]
            .startswith("Take 0.")
        )
    assert len(registry.control.all("definition")) == 1 + 8 * MIB // 500_500


async def test_equal_definitions_are_held_once_for_all_people(served, upstream):
    stack, registry = served
    upstream.tools = [tool(f"shared_{n}") for n in range(20)]
    for person in range(10):
        await to_thread(stack.send, "tools/list", route="signed", token=stack.token("signed", f"p{person}"))
    assert len(registry.control.all("definition")) == 20
    assert len([each for each in alive(Definition) if each.name.startswith("shared_")]) <= 2 * 20


def test_a_cursor_that_never_advances_is_followed_once(stack, upstream, name):
    upstream.answers["tools/list"] = {"tools": [tool(name)], "nextCursor": "again"}
    assert stack.call(name, route="old").result
    assert len(upstream.of("tools/list")) == 2
    assert name in [event["record"]["target"] for event in stack.events("definition")]


def test_a_stop_lets_calls_finish_for_the_drain_time_and_then_answers_them(tmp_path, upstream):
    async def brief(_):
        await asyncio.sleep(1)
        return text_result("finished")

    upstream.answers |= {"brief": brief, "endless": hanging(content_type="application/json")}
    stack = Stack(
        tmp_path, routes={"crm": {"upstream": upstream.url, "agents": AGENTS}}, limits={"drain_seconds": 3}
    )
    with stack.running("gateway") as process, ThreadPoolExecutor() as pool:
        calls = [pool.submit(stack.call, name, id=name) for name in ("brief", "endless")]
        eventually(lambda: len(upstream.calls) == 2)
        process.terminate()
        assert calls[0].result().text == "finished"
        assert (calls[1].result().status, calls[1].result().json["id"]) == (503, "endless")
        assert process.wait(30) == 0
