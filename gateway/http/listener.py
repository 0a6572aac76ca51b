"""Hands each request to a relay for its route, serves the public documents, and refuses the rest."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from gateway.endpoint.relay import EndpointRelay
from gateway.exchange.answers import Answer, refused
from gateway.http.client import HttpClient, headers_too_large
from gateway.protocol.messages import JSON, Message
from gateway.refusal import INVALID_REQUEST, Refusal, bad_request, unavailable, unrecordable
from gateway.registry import Registry
from gateway.relay import Relay
from gateway.reports.accept import READERS, accept
from schemas.errors import Unrecordable

# How long the last answers may take to leave, once the calls have ended.
FLUSH_SECONDS = 2

_STOPPED = replace(unavailable("gateway.stopped", "the gateway stopped"), decision="pass")
_LEGACY_SSE_PATHS = ("/sse", "/messages", "/messages/")
_NO_MESSAGE = Message.bodiless("")

Handle = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Listener(web.Server):
    """Until `ready`, the policy's activation is not on record, and nothing passes."""

    def __init__(self, registry: Registry, handle: Handle | None = None) -> None:
        super().__init__(handle or self._handle, handler_cancellation=True)
        self.registry, self.ready = registry, False

    def __call__(self) -> web.RequestHandler:
        return _Connection(self)

    async def shutdown(self, timeout: float | None = None) -> None:
        """Gives the calls in progress `limits.drain_seconds`, and then answers those left with an error."""
        self.registry.is_stopping = True
        calls, clock = self.registry.open_calls, self.registry.clock
        deadline = clock.monotonic() + self.registry.in_force.snapshot.limits.drain_seconds
        while any(not call.is_subscription for call in calls) and clock.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for call in calls:
            call.interrupt(_STOPPED)
        await super().shutdown(FLUSH_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        in_force, path = self.registry.in_force, request.rel_url.raw_path
        client = HttpClient(request, in_force.site, in_force.snapshot.limits, self.registry.budget)
        try:
            if (name := in_force.site.routes.get(path)) and self.ready and client.method != "OPTIONS":
                door = in_force.snapshot.doors[name]
                relay = (EndpointRelay if door.members else Relay)(self.registry, door, client)
                return await client.answer(await relay.serve(), name)
            if self.ready and (page := in_force.site.page_at(path)) is not None:
                from gateway.pages import serve  # Jinja and Authlib are loaded for the first visitor

                return await serve(self.registry, request, page)
            return await client.answer(await self._handle_unrouted(client, path))
        finally:
            client.hold.close()

    async def handle_handed_on(self, request: web.BaseRequest) -> web.StreamResponse:
        """Serves `/<endpoint or ->/<route>` for another worker. Even the token is checked again."""
        in_force, (*_, endpoint, name) = self.registry.in_force, ("", *request.path.split("/"))
        client = HttpClient(
            request, in_force.site, in_force.snapshot.limits, self.registry.budget, handed_on=True
        )
        try:
            if not (self.ready and (route := in_force.snapshot.find(endpoint.removeprefix("-"), name))):
                return await client.answer(
                    refused(unavailable("gateway.worker", "a worker is not ready"), _NO_MESSAGE)
                )
            return await client.answer(
                await Relay(self.registry, route, client).serve(), route.endpoint or name
            )
        finally:
            client.hold.close()

    async def _handle_unrouted(self, client: HttpClient, path: str) -> Answer:
        try:
            try:
                return await self._handle_other(client, path)
            except Refusal as refusal:
                answer, write = self.refuse_stray(refusal)
            await (write or asyncio.sleep(0))
        except Unrecordable:
            return refused(unrecordable(), _NO_MESSAGE)
        return answer

    async def _handle_other(self, client: HttpClient, path: str) -> Answer:
        site = self.registry.in_force.site
        if client.method == "OPTIONS":  # a browser sends no token with its preflight
            site.check(client.headers)
            return Answer(204, b"", site.preflight(client.headers))
        if client.method in ("GET", "HEAD") and path in site.documents:
            return Answer(200, site.documents[path], {"Content-Type": JSON})
        if not self.ready:
            raise Unrecordable
        for report_path, reader in READERS.items():
            if client.method == "POST" and path in site.paths(report_path):
                return await accept(self.registry, reader, client)
        if path.endswith(_LEGACY_SSE_PATHS):
            reason = "the HTTP+SSE transport of 2024-11-05 is not served; use Streamable HTTP at /<route>/mcp"
            raise Refusal("version.http_sse", reason, status=404, code=INVALID_REQUEST)
        reason = "nothing is served at this path; each route is at /<route>/mcp"
        raise Refusal("route.unknown", reason, status=404, code=INVALID_REQUEST)

    def refuse_stray(self, refusal: Refusal) -> tuple[Answer, Awaitable[None] | None]:
        """The answer to a request that reached no route, and the write of its event if it gets one."""
        in_force, write = self.registry.in_force, None
        refusal = replace(refusal, reason=in_force.snapshot.inspector.excerpt(refusal.reason))
        if self.registry.strangers.gets_a_row("", refusal.rule):
            fields = {"decision": "block", "step": "version", "rule": refusal.rule, "reason": refusal.reason}
            fields |= {"policy_version": in_force.snapshot.version, "outcome": "not_forwarded"}
            write = in_force.recorder.event("call", {**fields, "status": refusal.status})
        return refused(refusal, _NO_MESSAGE), write


class _Connection(web.RequestHandler):
    def __init__(self, listener: Listener) -> None:
        self._listener, self._limits = listener, listener.registry.in_force.snapshot.limits
        options: dict[str, Any] = dict.fromkeys(
            ("max_field_size", "max_line_size"), self._limits.header_bytes
        )
        options |= {"access_log": None, "auto_decompress": False}
        super().__init__(listener, loop=asyncio.get_running_loop(), **options)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Replaces aiohttp's answer to a request that it cannot parse, which quotes and logs the token."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        refusal = bad_request("request.http", "the request is not valid HTTP")
        answer, _ = self._listener.refuse_stray(
            headers_too_large(self._limits) if isinstance(exc, LineTooLong) else refusal
        )
        response = web.Response(status=answer.status, body=answer.body, headers=answer.headers)
        response.force_close()
        return response
