"""The Streamable HTTP transport."""

import asyncio
import math
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from yarl import URL

from gateway import threads
from gateway.policy.rates import Bucket
from gateway.protocol import sse
from gateway.protocol.encoding import Take, Undecodable, decoded
from gateway.protocol.messages import EVENT_STREAM, JSON, QUIET, Frame, media_type
from gateway.refusal import Refusal, over_limit, too_slow, upstream_fault
from gateway.upstream.connections import Connections, Response
from gateway.upstream.transport import Outgoing
from infra.http import same_origin
from infra.tls import client_context
from schemas.clock import Clock
from schemas.config.limits import Limits
from schemas.config.routes import Route

QUIET_SECONDS = 15
FRAMED_BYTES = 4096

_BOM = b"\xef\xbb\xbf"
_SESSION_ID = re.compile(r"[\x20-\x7e]*")


class HttpTransport:
    def __init__(self, route: Route, limits: Limits, clock: Clock) -> None:
        self._url, self._idle_seconds = URL(route.upstream), route.timeouts.idle
        self._limits, self._clock = limits, clock
        tls = client_context(route.tls) if route.tls else None
        self._connections = Connections(self._url, tls, route.timeouts.connect, limits.header_bytes)

    async def send(self, outgoing: Outgoing) -> "HttpReply":
        url, method, headers = self._url, outgoing.method, outgoing.headers
        if outgoing.body:
            method, headers = "POST", {**headers, "Content-Type": JSON}
        for _ in range(2):
            response = await self._connections.request(method, url, headers, outgoing.body)
            reply = HttpReply(response, outgoing, self._idle_seconds, self._limits, self._clock)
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

    def __init__(
        self, response: Response, outgoing: Outgoing, idle: float, limits: Limits, clock: Clock
    ) -> None:
        self._response, self._outgoing, self._limits, self._clock = response, outgoing, limits, clock
        self._heard = clock.monotonic()
        self._idle_seconds, self._deadline = idle, self._heard + outgoing.seconds
        self._take_decoded: Take = response.take
        self._unframed = b""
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
            burst = self._limits.stream_events
            self._allowance = Bucket(burst, burst / 10, self._clock)
            self._framer, self._events = sse.Framer(self._limits.body_bytes), deque[sse.Event]()
            if self._outgoing.endless:
                self._idle_seconds = self._deadline = math.inf
        try:
            self._take_decoded = decoded(response.take, self.headers.get("content-encoding", "identity"))
        except Undecodable:
            raise upstream_fault(
                "invalid", "the upstream used a Content-Encoding that was not offered"
            ) from None
        if not _SESSION_ID.fullmatch(self.headers.get("mcp-session-id", "")):
            raise upstream_fault("invalid", "the upstream's Mcp-Session-Id is not printable ASCII")

    @property
    def arrived(self) -> bool:
        return self._response.complete

    async def read(self) -> Frame | None:
        if self.streamed:
            return await self._read_event()
        if self._ended:
            return None
        chunks, size, self._ended = [], 0, True
        while (chunk := self._take()) or not self._response.complete:
            if not chunk:
                await self._wait()
                continue
            chunks.append(chunk)
            if (size := size + len(chunk)) > self._limits.body_bytes:
                raise self._too_large()
            await self._outgoing.hold.cover(size)
        body = await asyncio.to_thread(b"".join, chunks) if size > threads.LARGE_BYTES else b"".join(chunks)
        return Frame(body.removeprefix(_BOM), status=self.status)

    async def _read_event(self) -> Frame | None:
        quiet_until = self._clock.monotonic() + QUIET_SECONDS
        while not self._events:
            if chunk := self._unframed or self._take():
                await self._frame(chunk)
            elif self._response.complete:
                return None
            elif self._clock.monotonic() >= quiet_until:
                return QUIET
            else:
                await self._wait(quiet_until)
        event = self._events.popleft()
        if not self._allowance.take():
            raise over_limit(
                "stream_events", self._limits.stream_events, "the upstream's burst of events", 502
            )
        if self._events:
            await asyncio.sleep(0)  # other calls get a turn between two events
        if event.fields.get(b"event") == b"endpoint":
            reason = "the upstream speaks the HTTP+SSE transport of 2024-11-05, which is not served"
            raise upstream_fault("invalid", reason, rule="version.http_sse")
        return Frame(event.data if event.is_message else b"", event)

    async def _frame(self, chunk: bytes) -> None:
        """Lines are slow to frame, so a chunk full of them is taken a little at a time."""
        if len(chunk) > FRAMED_BYTES and chunk.count(b"\n") + chunk.count(b"\r") > FRAMED_BYTES // 16:
            await asyncio.sleep(0)
            chunk, self._unframed = chunk[:FRAMED_BYTES], chunk[FRAMED_BYTES:]
        else:
            self._unframed = b""
        try:
            self._events += self._framer.feed(chunk)
        except sse.EventTooLarge:
            raise self._too_large() from None
        await self._outgoing.hold.cover(self._framer.size + sum(len(event.raw) for event in self._events))

    def _take(self) -> bytes:
        try:
            chunk = self._take_decoded()
        except Undecodable:
            raise upstream_fault("invalid", "the upstream's reply cannot be decoded") from None
        if chunk:
            self._heard = self._clock.monotonic()
        return chunk

    async def _wait(self, until: float = math.inf) -> None:
        now, idle_until = self._clock.monotonic(), self._heard + self._idle_seconds
        if now >= min(idle_until, self._deadline):
            raise too_slow("idle" if idle_until < self._deadline else "total")
        await self._response.wait(min(idle_until, self._deadline, until) - now)

    def _too_large(self) -> Refusal:
        what = f"the upstream's message, in bytes{f' or past {sse.MAX_LINES} lines' * self.streamed},"
        return over_limit("body_bytes", self._limits.body_bytes, what, 502)

    def close(self, answered: bool) -> None:
        """Only a connection that carried the call's own reply is trusted with another call."""
        self._response.release() if answered else self._response.abort()
