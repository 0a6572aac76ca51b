"""The caller's side of one request, over aiohttp: reads it within the limits, and writes its answer."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.exchange.answers import Answer
from gateway.http.site import Site
from gateway.protocol import mirrors
from gateway.refusal import PARSE_ERROR, Refusal, bad_request, over_limit
from infra.http import read_at_most
from schemas.config.limits import Limits

# Enough of a request that will be refused to say what it asked for. Past this, it is not read.
REFUSED_BODY_BYTES = 64 * 1024
REFUSED_BODY_SECONDS = 5

_SINGLE = ("authorization", "origin", "host", "content-", "mcp-", "last-event-id")


def headers_too_large(limits: Limits) -> Refusal:
    return over_limit("header_bytes", limits.header_bytes, "the size of the request's headers", 431)


class HttpClient:
    def __init__(self, request: web.BaseRequest, site: Site, limits: Limits) -> None:
        self._request, self._site, self._limits = request, site, limits
        self._stream: web.StreamResponse | None = None
        self.method = request.method
        self.headers: Mapping[str, str] = {name.lower(): value for name, value in request.headers.items()}
        self.streaming = False

    def check(self) -> None:
        self._site.check(self.headers)
        sent = self._request.headers
        for name in self.headers if len(self.headers) != len(sent) else ():
            if name.startswith(_SINGLE) and len(sent.getall(name)) > 1:
                reason = f"the {name} header is repeated"
                if name.startswith("mcp-") and name != "mcp-session-id":
                    raise mirrors.mismatch(reason, "header.repeated")
                raise bad_request("header.repeated", reason)
        if sum(map(len, sent.values())) > self._limits.header_bytes:
            raise headers_too_large(self._limits)

    async def read(self, refusal: Refusal | None) -> bytes:
        request, limits, body = self._request, self._limits, None
        limit = min(REFUSED_BODY_BYTES, limits.body_bytes) if refusal else limits.body_bytes
        try:
            if request.content.is_eof():
                body = await read_at_most(request.content, limit)
            elif (request.content_length or 0) <= limit:
                if self.headers.get("expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0
                async with asyncio.timeout(REFUSED_BODY_SECONDS if refusal else limits.body_seconds):
                    body = await read_at_most(request.content, limit)
        except TimeoutError:
            late = over_limit("body_seconds", limits.body_seconds, "the wait for the body", 408)
            raise replace(refusal or late) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise bad_request(
                "request.malformed", "the request's body cannot be decoded", PARSE_ERROR
            ) from None
        if body is None:
            raise replace(refusal or over_limit("body_bytes", limits.body_bytes, "the request's size", 413))
        return body

    async def stream(self, headers: Mapping[str, str], data: bytes) -> None:
        try:
            if self._stream is None:
                self._stream = web.StreamResponse(headers={**headers, **self._site.cors(self.headers)})
                self.streaming = True
                await self._stream.prepare(self._request)
            if data:
                await self._stream.write(data)
        except ConnectionError:
            raise asyncio.CancelledError from None

    async def answer(self, answer: Answer, route: str = "") -> web.StreamResponse:
        if self._stream is not None:
            with suppress(ConnectionError):
                await self._stream.write_eof(answer.body)
            return self._stream
        headers = answer.headers
        if "origin" in self.headers:
            headers = {**headers, **self._site.cors(self.headers)}
        if answer.challenge is not None:
            headers = {**headers, "WWW-Authenticate": self._site.challenge(route, answer.challenge)}
        return web.Response(status=answer.status, body=answer.body, headers=headers)
