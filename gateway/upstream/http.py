"""The Streamable HTTP transport."""

import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress

from yarl import URL

from gateway.protocol import sse
from gateway.protocol.messages import EVENT_STREAM, JSON, QUIET, Frame, media_type
from gateway.refusal import Refusal, over_limit, upstream_fault
from gateway.upstream.connections import Connections, Response
from gateway.upstream.transport import Outgoing
from infra.http import same_origin
from infra.tls import client_context
from schemas.clock import Clock
from schemas.config.limits import Limits
from schemas.config.routes import Route

QUIET_SECONDS = 15
INFLATED_BYTES = 64 * 1024  # how much is decompressed at a time

_BOM = b"\xef\xbb\xbf"
_SESSION_ID = re.compile(r"[\x20-\x7e]*")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class HttpTransport:
    def __init__(self, route: Route, limits: Limits, clock: Clock) -> None:
        self._url, self._idle_seconds = URL(route.upstream), route.timeouts.idle
        self._limit, self._clock = limits.body_bytes, clock
        tls = client_context(route.tls) if route.tls else None
        self._connections = Connections(self._url, tls, route.timeouts.connect, limits.header_bytes)

    async def send(self, outgoing: Outgoing) -> "HttpReply":
        url, method, headers = self._url, outgoing.method, outgoing.headers
        if outgoing.body:
            method, headers = "POST", {**headers, "Content-Type": JSON}
        for _ in range(2):
            response = await self._connections.request(method, url, headers, outgoing.body)
            reply = HttpReply(response, outgoing, self._idle_seconds, self._limit, self._clock)
            try:
                await reply.read_head()
            except BaseException:
                response.abort()
                raise
            if not 300 <= reply.status < 400:
                return reply
            response.abort()
            # Many servers move /mcp to /mcp/. Nothing is ever sent on to another origin.
            with suppress(ValueError):
                url = url.join(URL(reply.headers.get("location", "")))
            if reply.status not in (307, 308) or not same_origin(url, self._url):
                break
        raise upstream_fault("error", "the upstream redirects elsewhere; give the route its final URL")

    def close(self) -> None:
        self._connections.close()


class HttpReply:
    """A response's body as one frame, or its event stream as one frame for each event."""

    status: int
    headers: Mapping[str, str]
    streamed: bool

    def __init__(self, response: Response, outgoing: Outgoing, idle: float, limit: int, clock: Clock) -> None:
        self._response, self._endless, self._limit, self._clock = response, outgoing.endless, limit, clock
        self._heard = clock.monotonic()
        self._idle_seconds, self._deadline = idle, self._heard + outgoing.seconds
        self._inflater: zlib._Decompress | None = None
        self._framer: sse.Framer | None = None
        self._events: Iterator[sse.Event] = iter(())
        self._ended = False

    async def read_head(self) -> None:
        response = self._response
        while not response.status:
            await self._wait()
        self.status, self.headers = response.status, response.headers
        self.streamed = (
            self.status == 200 and media_type(self.headers.get("content-type", "")) == EVENT_STREAM
        )
        if self.streamed:
            self._framer = sse.Framer(self._limit)
            if self._endless:
                self._idle_seconds = self._deadline = float("inf")
        if (encoding := self.headers.get("content-encoding", "identity").lower()) in ("gzip", "deflate"):
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        elif encoding != "identity":
            raise upstream_fault("invalid", "the upstream used a Content-Encoding that was not offered")
        if not _SESSION_ID.fullmatch(self.headers.get("mcp-session-id", "")):
            raise upstream_fault("invalid", "the upstream's Mcp-Session-Id is not printable ASCII")

    @property
    def arrived(self) -> bool:
        return self._response.complete

    async def read(self) -> Frame | None:
        if self._framer:
            return await self._read_event(self._framer)
        if self._ended:
            return None
        chunks, size, self._ended = [], 0, True
        while (chunk := self._take()) or not self._response.complete:
            if not chunk:
                await self._wait()
            elif (size := size + len(chunk)) > self._limit:
                raise self._too_large()
            else:
                chunks.append(chunk)
        return Frame(b"".join(chunks).removeprefix(_BOM), status=self.status)

    async def _read_event(self, framer: sse.Framer) -> Frame | None:
        quiet_until = self._clock.monotonic() + QUIET_SECONDS
        while (event := next(self._events, None)) is None:
            if chunk := self._take():
                try:
                    self._events = iter(framer.feed(chunk))
                except sse.EventTooLarge:
                    raise self._too_large() from None
            elif self._response.complete:
                return None
            elif self._clock.monotonic() >= quiet_until:
                return QUIET
            else:
                await self._wait(quiet_until)
        if event.fields.get(b"event") == b"endpoint":
            reason = "the upstream speaks the HTTP+SSE transport of 2024-11-05, which is not served"
            raise upstream_fault("invalid", reason, rule="version.http_sse")
        return Frame(event.data if event.is_message else b"", event)

    def _take(self) -> bytes:
        """The next piece of the body that has arrived, decompressed; or nothing."""
        chunk = self._inflate(self._inflater) if self._inflater else self._response.take()
        if chunk:
            self._heard = self._clock.monotonic()
        return chunk

    def _inflate(self, inflater: "zlib._Decompress") -> bytes:
        try:
            while True:
                packed = inflater.unused_data or inflater.unconsumed_tail or self._response.take()
                if inflater.eof and packed:  # gzip allows one member after another
                    inflater = self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                if (chunk := inflater.decompress(packed, INFLATED_BYTES)) or not packed:
                    return chunk
        except zlib.error:
            raise upstream_fault("invalid", "the upstream's reply cannot be decoded") from None

    async def _wait(self, until: float = float("inf")) -> None:
        now, idle_until = self._clock.monotonic(), self._heard + self._idle_seconds
        if now >= min(idle_until, self._deadline):
            name = "idle" if idle_until < self._deadline else "total"
            reason = f"the upstream did not answer in time (timeouts.{name})"
            raise upstream_fault("timeout", reason, status=504)
        await self._response.wait(min(idle_until, self._deadline, until) - now)

    def _too_large(self) -> Refusal:
        return over_limit("body_bytes", self._limit, "the size of the upstream's message", 502)

    def close(self, answered: bool) -> None:
        """Only a connection that carried the call's own reply is trusted with another call."""
        self._response.release() if answered else self._response.abort()
