"""The caller's side of one request, over aiohttp: reads it within the limits, and writes its answer."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.budget import FREE_BYTES, Budget, Hold
from gateway.exchange.answers import Answer
from gateway.http.site import Site
from gateway.protocol import mirrors
from gateway.protocol.encoding import Take, Undecodable, decoded
from gateway.refusal import PARSE_ERROR, Refusal, bad_request, over_limit
from schemas.config.limits import Limits

# Enough of a request that will be refused to say what it asked for. Past this, it is not read.
REFUSED_BODY_BYTES = 64 * 1024
REFUSED_BODY_SECONDS = 5

_SINGLE = ("authorization", "origin", "host", "content-", "mcp-", "last-event-id")


def headers_too_large(limits: Limits) -> Refusal:
    return over_limit("header_bytes", limits.header_bytes, "the size of the request's headers", 431)


class HttpClient:
    def __init__(
        self, request: web.BaseRequest, site: Site, limits: Limits, budget: Budget, handed_on: bool = False
    ) -> None:
        self._request, self._site, self._limits = request, site, limits
        self._stream: web.StreamResponse | None = None
        self.method = request.method
        self.headers: Mapping[str, str] = {name.lower(): value for name, value in request.headers.items()}
        self.streaming = self._writing = False
        self.handed_on = handed_on
        self.hold = Hold(budget, limits)
        self._arrived = b""

    def check(self) -> None:
        if not self.handed_on:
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

    async def read(self, certain: Callable[[], Refusal | None], limit_name: str = "body_bytes") -> bytes:
        request, limits = self._request, self._limits
        content, limit = request.content, getattr(limits, limit_name)
        is_whole = content.is_eof() and not content.exception() and "content-encoding" not in self.headers
        if is_whole and content.total_bytes <= min(limit, FREE_BYTES, REFUSED_BODY_BYTES):
            return content.read_nowait()
        refusal = certain()
        limit = min(REFUSED_BODY_BYTES, limit) if refusal else limit
        try:
            take = decoded(self._take, self.headers.get("content-encoding", "identity"))
            if content.is_eof():
                body = await self._read_all(take, limit)
            elif (request.content_length or 0) > limit:
                body = None
            else:
                if self.headers.get("expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0
                async with asyncio.timeout(REFUSED_BODY_SECONDS if refusal else limits.body_seconds):
                    body = await self._read_all(take, limit)
        except TimeoutError:
            late = over_limit("body_seconds", limits.body_seconds, "the wait for the body", 408)
            raise replace(refusal or late) from None
        except (Undecodable, web.RequestPayloadError, HttpProcessingError):
            raise bad_request(
                "request.malformed", "the request's body cannot be decoded", PARSE_ERROR
            ) from None
        if body is None:
            raise replace(refusal or over_limit(limit_name, limit, "the request's size", 413))
        self.hold.keep_request()
        return body

    async def _read_all(self, take: Take, limit: int) -> bytes | None:
        """The whole body, or None as soon as it passes the limit."""
        content, chunks, size = self._request.content, [], 0
        while (chunk := take()) or not content.at_eof():
            if not chunk:
                self._arrived = await content.readany()
                continue
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                return None
            await self.hold.cover(size, request=True)
        return b"".join(chunks)

    def _take(self) -> bytes:
        chunk, self._arrived = self._arrived, b""
        return chunk or self._request.content.read_nowait()

    async def stream(self, headers: Mapping[str, str], data: bytes) -> None:
        if self._stream is None:
            self._stream = web.StreamResponse(headers={**headers, **self._site.cors(self.headers)})
            self.streaming = True
        self._writing = True
        try:
            async with asyncio.timeout(self._limits.body_seconds):
                await self._stream.prepare(self._request)
                await self._stream.write(data)
        except ConnectionError:
            raise asyncio.CancelledError from None
        except TimeoutError:
            seconds = self._limits.body_seconds
            raise over_limit("body_seconds", seconds, "the wait for the caller to read", 408) from None
        self._writing = False

    async def answer(self, answer: Answer, route: str = "") -> web.StreamResponse:
        """Sends the end of the response. A caller that does not read it in time is cut off."""
        headers, response = answer.headers, self._stream
        if "origin" in self.headers:
            headers = {**headers, **self._site.cors(self.headers)}
        if answer.challenge is not None:
            headers = {**headers, "WWW-Authenticate": self._site.challenge(route, answer.challenge)}
        if response is None:
            if len(answer.body) <= FREE_BYTES:
                return web.Response(status=answer.status, body=answer.body, headers=headers)
            response = web.StreamResponse(status=answer.status, headers=headers)
            response.content_length = len(answer.body)
        try:
            # One that was cut off in the middle of a write has stopped reading already.
            async with asyncio.timeout(0 if self._writing else self._limits.body_seconds):
                await response.prepare(self._request)
                await response.write(answer.body)
                await response.write_eof()
        except (ConnectionError, TimeoutError):
            if transport := self._request.transport:
                transport.abort()
        return response
