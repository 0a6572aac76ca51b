"""The MCP port: hands each request to its route, and refuses the rest on the record."""

from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from gateway import decisions, reports
from gateway.call import Call
from gateway.intake import headers_of, headers_too_large
from gateway.refusal import INVALID_REQUEST, Refusal, bad_request
from gateway.responses import error_response, unrecordable
from gateway.state import Setup
from gateway.upstream import JSON
from schemas.errors import Unrecordable

_LEGACY_SSE_PATHS = ("/sse", "/messages", "/messages/")


class Front(web.Server):
    """`setup` is replaced on a reload. Until `ready`, its activation is not on record, and nothing passes."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.ready = False
        sizes: dict[str, Any] = dict.fromkeys(("max_field_size", "max_line_size"), setup.limits.header_bytes)
        super().__init__(self._handle, handler_cancellation=True, access_log=None, **sizes)

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, loop=self._loop, **self._kwargs)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        setup, headers, path = self.setup, headers_of(request), request.rel_url.raw_path
        route = setup.by_path.get(path)
        setup.open_calls += 1
        try:
            if route and self.ready and request.method != "OPTIONS":
                return await decisions.serve(Call(setup, route, headers, request.method), request)
            return await self._handle_other(request, headers, path)
        except Refusal as refusal:
            return await self._refuse(refusal, headers)
        except Unrecordable:
            return error_response(setup.site, "", unrecordable(), setup.site.cors(headers))
        finally:
            setup.open_calls -= 1
            setup.services.open_calls.discard(id(request))

    async def _handle_other(
        self, request: web.BaseRequest, headers: dict[str, str], path: str
    ) -> web.Response:
        site = self.setup.site
        if request.method == "OPTIONS":  # a browser sends no token with its preflight
            site.check(headers)
            return web.Response(status=204, headers=site.preflight(headers))
        if request.method in ("GET", "HEAD") and path in site.documents:
            return web.Response(body=site.documents[path], content_type=JSON, headers=site.cors(headers))
        if not self.ready:
            raise Unrecordable
        for endpoint, reader in reports.READERS.items():
            if request.method == "POST" and path in site.paths(endpoint):
                return await reports.accept(self.setup, reader, request, headers)
        if path.endswith(_LEGACY_SSE_PATHS):
            reason = "the HTTP+SSE transport of 2024-11-05 is not served; use Streamable HTTP at /<route>/mcp"
            raise Refusal("version.http_sse", reason, status=404, code=INVALID_REQUEST)
        reason = "nothing is served at this path; each route is at /<route>/mcp"
        raise Refusal("route.unknown", reason, status=404, code=INVALID_REQUEST)

    async def _refuse(self, refusal: Refusal, headers: dict[str, str]) -> web.Response:
        try:
            if write := self.record_stray(refusal):
                await write
        except Unrecordable:
            refusal = unrecordable()
        return error_response(self.setup.site, "", refusal, self.setup.site.cors(headers))

    def record_stray(self, refusal: Refusal) -> Any:
        """Starts recording the refusal of a request that reached no route."""
        recorder = self.setup.services.recorder
        refusal.reason = self.setup.inspector.quote(refusal.reason)
        fields = {"decision": "block", "step": "version", "rule": refusal.rule, "reason": refusal.reason}
        fields |= {"policy_version": self.setup.version, "outcome": "not_forwarded"}
        if recorder.admits_anonymous("", refusal.rule):
            return recorder.event("call", {**fields, "status": refusal.status})
        return None


class _Connection(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own answer to a request that it cannot parse quotes it, token and all, and logs it."""
        front = self._manager
        if status != 400 or not isinstance(front, Front):
            return super().handle_error(request, status, exc, message)
        refusal = bad_request("request.http", "the request is not valid HTTP")
        if isinstance(exc, LineTooLong):
            refusal = headers_too_large(front.setup.limits)
        front.record_stray(refusal)
        response = error_response(front.setup.site, "", refusal, {})
        response.force_close()
        return response
