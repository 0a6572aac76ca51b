"""Servers whose every byte a test can choose, each on a thread of its own."""

import asyncio
import contextlib
import inspect
import json
import threading
from dataclasses import dataclass

from aiohttp import web

from tests.support.programs import free_port


@contextlib.contextmanager
def serving(handler, port=None, tls=None):
    """Serves `async handler(request)` on loopback, and gives its URL."""
    port, loop = port or free_port(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start():
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, max_field_size=1 << 16)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        return runner

    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"http{'s' if tls else ''}://127.0.0.1:{port}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@dataclass
class Received:
    http: web.Request
    body: bytes
    message: dict

    @property
    def headers(self):
        return self.http.headers

    @property
    def params(self):
        return self.message.get("params", {})

    def reply(self, result):
        return json.dumps({"jsonrpc": "2.0", "id": self.message.get("id"), "result": result}).encode()

    async def stream(self, content_type="text/event-stream"):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(self.http)
        return response


def text_result(text, **more):
    return {"resultType": "complete", "content": [{"type": "text", "text": text}], **more}


def tool(name, description="A tool.", **more):
    return {"name": name, "description": description, "inputSchema": {"type": "object"}, **more}


class Upstream:
    """`answers[tool or method]` is a result, a whole body, a response, or a function of what was received.

    By default it lists `tools`, and a tool call is answered with its own arguments.
    """

    def __init__(self, tools=()):
        self.tools, self.answers, self.received = list(tools), {}, []

    @contextlib.contextmanager
    def running(self, **options):
        with serving(self._handle, **options) as base:
            self.url = f"{base}/mcp"
            yield self

    def of(self, method):
        return [received for received in self.received if received.message.get("method") == method]

    @property
    def calls(self):
        return self.of("tools/call")

    async def _handle(self, request):
        body = await request.read()
        received = Received(request, body, json.loads(body) if body else {})
        self.received.append(received)
        method = received.message.get("method", request.method)
        answer = self.answers.get(received.params.get("name"), self.answers.get(method, self._usual))
        if callable(answer):
            answer = answer(received)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, dict):
            answer = received.reply(answer)
        return (
            web.Response(body=answer, content_type="application/json")
            if isinstance(answer, bytes)
            else answer
        )

    def _usual(self, received):
        method = received.message.get("method")
        if not method or "id" not in received.message:
            return web.Response(status=202 if received.body else 405)
        if method == "server/discover":
            offer = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
            return {"resultType": "complete", "ttlMs": 0, "cacheScope": "private", **offer}
        if method == "tools/list":
            return {"resultType": "complete", "tools": self.tools, "ttlMs": 0, "cacheScope": "public"}
        return text_result(json.dumps(received.params.get("arguments")))
