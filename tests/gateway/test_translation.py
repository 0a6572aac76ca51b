"""Modern callers of an HTTP server that has sessions."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from gateway.workers import Workers
from infra.config_file import load_config
from tests.support.programs import eventually
from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import Upstream, text_result, tool


class Stateful(Upstream):
    """A server of 2025. Its tool `session` says which one the call came in."""

    def __init__(self):
        super().__init__(map(tool, ("session", "pay")))
        self.sessions = set()
        self.answers["initialize"] = self._begin
        self.answers["session"] = lambda received: text_result(received.headers["Mcp-Session-Id"])

    def _begin(self, received):
        self.sessions.add(session := f"session-{len(self.of('initialize'))}")
        body = received.reply({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}})
        return web.Response(body=body, content_type="application/json", headers={"Mcp-Session-Id": session})

    async def _handle(self, request):
        session = request.headers.get("Mcp-Session-Id")
        if session not in self.sessions and b'"initialize"' not in await request.read():
            return web.Response(status=404 if session else 400)
        return await super()._handle(request)


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    with Stateful().running() as server:
        routes = {"crm": {"upstream": server.url, "agents": {"bot": EVERYTHING}}}
        stack = Stack(tmp_path_factory.mktemp("translation"), routes=routes, workers=2)
        with stack.running("gateway"):
            yield stack, server
    assert '"level":"error"' not in stack.log.read_text(), stack.log.read_text()[-3000:]


@pytest.fixture
def server(_served):
    return _served[1]


def test_a_person_has_one_session_whichever_worker_takes_the_call(stack):
    assert len({stack.call("session").text for _ in range(20)}) == 1


def test_workers_are_numbered_from_nought_while_another_stack_is_stopping(stack, monkeypatch):
    monkeypatch.setattr(os, "getppid", lambda: 1)
    first, second = (Workers(load_config(stack.path), time) for _ in range(2))
    with first.numbered() as path, second.numbered():
        assert (first.own, second.own) == (0, 1)
    assert not path.exists()


def test_a_forgotten_session_is_begun_again_and_no_running_call_is_repeated(stack, server):
    may_end, token = threading.Event(), stack.token(person="payer")

    async def pay(_):
        await asyncio.to_thread(may_end.wait, 30)
        return text_result("paid")

    def payments():
        return [call for call in server.calls if call.params["name"] == "pay"]

    server.answers["pay"], before = pay, stack.call("session", token=token).text
    with ThreadPoolExecutor() as pool:
        paying = pool.submit(stack.call, "pay", token=token)
        eventually(payments)
        server.sessions.clear()
        assert stack.call("session", token=token).text != before
        may_end.set()
        assert paying.result().text == "paid"
    assert len(payments()) == 1


def test_a_call_whose_reply_cannot_be_resumed_is_not_repeated(stack, server):
    def hang_up(_):
        server.sessions.clear()
        return web.Response(body=b"id: 1\ndata:\n\n", content_type="text/event-stream")

    server.answers["once"] = hang_up
    assert "resuming" in stack.call("once", token=stack.token(person="resumer")).error["message"]
    assert [call.params["name"] for call in server.calls].count("once") == 1
