"""Servers as they are really reached: with header options, behind balancers and proxies, on HTTP+SSE."""

import asyncio
import contextlib
import itertools
import json
import os
import select
import socket
import socketserver
import ssl
import threading

import pytest
import trustme
from aiohttp import web

from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import Upstream, serving, text_result

AGENTS = {"agents": {"bot": EVERYTHING}, "legacy": True}


class EventServer:
    """The HTTP+SSE transport of 2024-11-05. At /stray, its stream names another origin."""

    async def handle(self, request):
        if request.method == "GET":
            self.stream = stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)
            origin = b"http://127.0.0.1:1" if request.path == "/stray" else b""
            await stream.write(b"event: endpoint\ndata: %b/messages?session=1\n\n" % origin)
            await asyncio.sleep(600)
        if request.path != "/messages":
            return web.Response(status=405)
        if "id" in (message := await request.json()):
            greeting = {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}}
            result = (
                greeting if message["method"] == "initialize" else {"tools": [], "content": [{"text": "old"}]}
            )
            await self.stream.write(
                b"data: %b\n\n" % json.dumps({"id": message["id"], "result": result}).encode()
            )
        return web.Response(status=202)


def balanced(upstream, version):
    """A legacy server whose sessions are found only with their own affinity cookie."""
    numbers, upstream.sessions = itertools.count(), set()

    def initialize(received):
        upstream.sessions.add(session := f"s{next(numbers)}")
        headers = {"Mcp-Session-Id": session, "Set-Cookie": f"node={session}; Path=/; HttpOnly"}
        return web.Response(
            body=received.reply({"protocolVersion": version, "capabilities": {}}), headers=headers
        )

    def call(received):
        if not (session := received.headers.get("Mcp-Session-Id")):
            return web.Response(status=400, text="Bad Request: No valid session ID provided")
        if received.headers.get("Cookie") != f"node={session}" or session not in upstream.sessions:
            return web.Response(status=404)
        return {"tools": [], "content": [{"text": session}]}

    upstream.answers |= {"initialize": initialize} | dict.fromkeys(
        ("tools/call", "tools/list", "server/discover"), call
    )


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    with contextlib.ExitStack() as started:
        servers = {
            name: started.enter_context(Upstream().running()) for name in ("crm", "balanced", "oldest")
        }
        balanced(servers["balanced"], "2025-11-25"), balanced(servers["oldest"], "2024-11-05")
        events = started.enter_context(serving(EventServer().handle))
        urls = {name: each.url for name, each in servers.items()} | {
            "sse": f"{events}/sse",
            "stray": f"{events}/stray",
        }
        routes = {name: {"upstream": url, **AGENTS} for name, url in urls.items()}
        routes["crm"] |= {
            "headers": {"X-Tenant": "acme", "X-Key": "${CRM_KEY}"},
            "pass_headers": ["X-MCP-Toolsets"],
        }
        stack = Stack(tmp_path_factory.mktemp("networks"), routes=routes)
        started.enter_context(stack.running("gateway", env=os.environ | {"CRM_KEY": "opensesame42"}))
        yield stack, servers
    assert '"level":"error"' not in stack.log.read_text(), stack.log.read_text()[-3000:]


def session_with(stack, route):
    begun = stack.send("initialize", {"protocolVersion": "2025-11-25"}, route=route, modern=False)
    assert begun.result["protocolVersion"] == "2025-11-25"
    return {"route": route, "modern": False, "headers": {"Mcp-Session-Id": begun.headers["Mcp-Session-Id"]}}


def test_headers_are_added_and_passed_ones_are_inspected(_served):
    stack, upstream = _served[0], _served[1]["crm"]
    upstream.answers["echo"] = lambda received: text_result(received.headers["X-Key"])
    assert (
        stack.call("echo", headers={"x-mcp-toolsets": "repos", "X-Other": "1"}).text
        == "[CUSTOMS-REDACTED:secret]"
    )
    sent = upstream.calls[0].headers
    assert (sent["X-Tenant"], sent["X-MCP-Toolsets"], sent.get("X-Other")) == ("acme", "repos", None)
    assert stack.call("echo", headers={"X-MCP-Toolsets": "ana@corp.example"}).result["isError"]
    assert len(upstream.calls) == 1 and "opensesame42" not in json.dumps(stack.events())


@pytest.mark.parametrize("name", ["Authorization", "cookie", "Mcp-Session-Id", "Host", "X-Api-Key"])
def test_credentials_cookies_and_protocol_headers_cannot_be_passed(tmp_path, name):
    stack = Stack(tmp_path, routes={"crm": {"upstream": "http://127.0.0.1:1/", "pass_headers": [name]}})
    assert "routes.crm.pass_headers.0" in stack.customs("check", code=2).stderr


def test_an_affinity_cookie_follows_its_own_session_and_no_other(stack):
    first, second = session_with(stack, "balanced"), session_with(stack, "balanced")
    assert stack.call("a", **first).text == stack.call("a", **first).text != stack.call("a", **second).text


def test_a_modern_caller_is_translated_once_refused_and_gets_a_new_session_when_its_own_ends(_served):
    stack, upstream = _served[0], _served[1]["balanced"]
    before, upstream.received = stack.call("a", route="balanced"), []
    assert before.result["resultType"] == "complete" and stack.call("a", route="balanced").text == before.text
    assert [each.headers["MCP-Protocol-Version"] for each in upstream.calls] == ["2025-11-25"]
    assert stack.call("a", route="balanced", token=stack.token("balanced", "person-2")).text != before.text
    upstream.sessions.clear()
    assert stack.call("a", route="balanced").text in upstream.sessions


@pytest.mark.parametrize("route", ["oldest", "sse"])
def test_servers_of_2024_are_reached_by_both_eras(stack, route):
    for options in (session_with(stack, route), {"route": route}):
        assert stack.call("a", **options).text and stack.last_call()["server_version"] == "2024-11-05"


def test_a_streams_endpoint_must_stay_on_the_servers_origin(stack):
    assert "another origin" in stack.send("tools/list", route="stray").error["message"]


class Proxy(socketserver.StreamRequestHandler):
    """Leads every host name to loopback, and notes what it was asked."""

    rbufsize = 0

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")) + b"\r\n"
        self.server.asked.append(head.decode())
        method, target = head.split()[:2]
        with socket.create_connection(
            ("127.0.0.1", int(target.rpartition(b":")[2].partition(b"/")[0]))
        ) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n") if method == b"CONNECT" else server.sendall(head)
            other = {server: self.connection, self.connection: server}
            with contextlib.suppress(OSError):
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)


def test_proxies_are_used_for_both_schemes_except_for_the_hosts_excused(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("crm.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with (
        Upstream().running() as plain,
        Upstream().running(tls=tls) as secure,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        proxy.asked, proxy.daemon_threads = [], True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        urls = {"plain": plain.url, "secure": secure.url}
        routes = {
            name: {"upstream": url.replace("127.0.0.1", "crm.test"), **AGENTS} for name, url in urls.items()
        }
        routes["secure"]["tls"], routes["direct"] = {"ca_file": "ca.pem"}, {"upstream": plain.url, **AGENTS}
        address = f"http://ana:pw@127.0.0.1:{proxy.server_address[1]}"
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        stack = Stack(tmp_path, routes=routes)
        with stack.running(
            "gateway", env=env | {"HTTP_PROXY": address, "https_proxy": address, "NO_PROXY": "127.0.0.1"}
        ):
            assert all(stack.call("echo", route=name).result for name in routes)
        proxy.shutdown()
    assert [head.split()[0] for head in proxy.asked] == ["POST", "CONNECT"]
    assert all("Proxy-Authorization: Basic YW5hOnB3" in head for head in proxy.asked)
    assert "Proxy-Authorization" not in secure.calls[0].headers
