"""The Streamable HTTP transport."""

import asyncio
import math
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Awaitable, Mapping
from contextlib import suppress

from yarl import URL

from gateway import threads
from gateway.budget import FREE_BYTES
from gateway.policy.rates import Bucket
from gateway.protocol import sse
from gateway.protocol.encoding import Take, Undecodable, decoded
from gateway.protocol.messages import EVENT_STREAM, JSON, QUIET, Frame, media_type
from gateway.refusal import Refusal, over_limit, too_slow, upstream_fault
from gateway.upstream.connections import Connections, Response
from gateway.upstream.transport import QUIET_SECONDS, SESSION, Outgoing
from infra.http import same_origin
from schemas.clock import Clock

MAX_COOKIE_CHARACTERS = 4096
FRAMED_BYTES = 4096

_BEFORE_COOKIES = "\t"  # which no session's id can hold
_SESSION_ID = re.compile(r"[\x20-\x7e]*")


class HttpTransport:
    def __init__(self, connections: Connections, clock: Clock) -> None:
        self.url, self._connections, self._clock = connections.url, connections, clock

    async def send(
        self, outgoing: Outgoing, url: URL | None = None, names_endpoint: bool = False
    ) -> "HttpReply":
        """`url` must be on the same origin. Only a stream that `names_endpoint` may be one of HTTP+SSE."""
        url, method, headers = (
            url or self.url,
            "POST" if outgoing.body else outgoing.method,
            _headers(outgoing),
        )
        deadline = self._clock.monotonic() + outgoing.seconds
        for _ in range(2):
            response = await self._connections.request(method, url, headers, outgoing.body)
            reply = HttpReply(response, outgoing, self._clock, deadline, names_endpoint)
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
            if reply.status not in (307, 308) or not same_origin(url, self.url):
                break
        raise upstream_fault("error", "the upstream redirects elsewhere; give the route its final URL")

    def close(self) -> None:
        self._connections.close()


def _headers(outgoing: Outgoing) -> dict[str, str]:
    headers, credential = {**outgoing.options, **outgoing.headers}, outgoing.credential
    if outgoing.body:
        headers["Content-Type"] = JSON
    if credential.header:
        headers[credential.header] = credential.value
    if _BEFORE_COOKIES in headers.get(SESSION, ""):
        headers[SESSION], _, cookies = headers[SESSION].partition(_BEFORE_COOKIES)
        headers["Cookie"] = "; ".join(filter(None, (headers.get("Cookie"), cookies)))
    return headers


def _with_cookies(session: str, set_cookie: str) -> str:
    """A load balancer's affinity cookies travel inside the session's id, so they follow it and no other."""
    pairs = (line.partition(";")[0].strip() for line in set_cookie.split("\n"))
    cookies = "; ".join(pair for pair in pairs if "=" in pair and _SESSION_ID.fullmatch(pair))
    return f"{session}{_BEFORE_COOKIES}{cookies}" if 0 < len(cookies) <= MAX_COOKIE_CHARACTERS else session


class HttpReply:
    """A response's body as one frame, or its event stream as one frame for each event."""

    status: int
    headers: Mapping[str, str]
    streamed: bool

    def __init__(
        self, response: Response, outgoing: Outgoing, clock: Clock, deadline: float, names_endpoint: bool
    ) -> None:
        self._response, self._outgoing, self._clock = response, outgoing, clock
        self._limits, self._names_endpoint = outgoing.hold.limits, names_endpoint
        self._heard = clock.monotonic()
        self._idle_seconds, self._deadline = outgoing.idle_seconds, deadline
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
        if SESSION in self.headers and "set-cookie" in self.headers:
            response.headers[SESSION] = _with_cookies(self.headers[SESSION], self.headers["set-cookie"])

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
            if size > FREE_BYTES:
                await self._outgoing.hold.cover(size)
        body = await asyncio.to_thread(b"".join, chunks) if size > threads.LARGE_BYTES else b"".join(chunks)
        return Frame(body.removeprefix(BOM_UTF8), status=self.status)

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
        if event.fields.get(b"event") == b"endpoint" and not self._names_endpoint:
            reason = "the upstream opened a stream of the HTTP+SSE transport, which was not asked for"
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

    def _wait(self, until: float = math.inf) -> Awaitable[None]:
        now, idle_until = self._clock.monotonic(), self._heard + self._idle_seconds
        if now >= min(idle_until, self._deadline):
            raise too_slow("idle" if idle_until < self._deadline else "total")
        return self._response.wait(min(idle_until, self._deadline, until) - now)

    def _too_large(self) -> Refusal:
        what = f"the upstream's message, in bytes{f' or past {sse.MAX_LINES} lines' * self.streamed},"
        return over_limit("body_bytes", self._limits.body_bytes, what, 502)

    def close(self, answered: bool) -> None:
        """Only a connection that carried the call's own reply is trusted with another call."""
        self._response.release() if answered else self._response.abort()
