"""Forwards a call, and releases each of the server's messages once its event is durable."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress

import aiohttp
from aiohttp import web

from gateway import handles, replies, verdicts
from gateway.call import Call
from gateway.connections import Response
from gateway.inspection import Inspection
from gateway.protocol import jsontext, messages, sse
from gateway.protocol.messages import END_SESSION, STREAM
from gateway.refusal import Refusal, UpstreamFault
from gateway.replies import Reply
from gateway.upstream import BOTH, EVENT_STREAM, FAILURES, JSON, fault_of, media_type
from schemas.events import Outcome

KEEP_ALIVE_SECONDS = 15
DRAIN_SECONDS = 1

_PASS = {"decision": "pass"}
_DROPPED = {
    "decision": "modify",
    "step": "results",
    "rule": "results.modified",
    "reason": "dropped an event's id or comment",
}
_STREAM_HEADERS = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_draining: set[asyncio.Task[None]] = set()


class CallerLeft(Exception):
    pass


class Relay:
    """`stream` is set once the response has begun, and a refusal can only be its last event."""

    def __init__(self, call: Call, request: web.BaseRequest, reauthorize: Callable[[Call], None]) -> None:
        self._call, self._request, self._reauthorize = call, request, reauthorize
        self.headers = call.setup.site.cors(call.headers) if "origin" in call.headers else {}
        self.stream: web.StreamResponse | None = None
        self.withheld: Inspection | None = None  # the reply that a refusal kept back, for the record
        self._resumable = False

    async def forward(self, body: bytes, mirrored: dict[str, str]) -> web.StreamResponse:
        call, upstream = self._call, self._call.route.upstream
        method = call.message.method
        headers = {"Accept": _accept(call), **call.session, **mirrored}
        if body:
            headers["Content-Type"] = JSON
        if "traceparent" in call.headers and messages.trace_of(call.headers["traceparent"]):
            headers["traceparent"] = call.headers["traceparent"]
        if method == STREAM and "last-event-id" in call.headers:
            headers["Last-Event-ID"] = call.headers["last-event-id"]
        endless = method in (STREAM, "subscriptions/listen")
        waits = upstream.call_waits
        if endless:
            waits = waits._replace(total=min(waits.total, call.token.expires - time.time()))
        call.forwarded = True
        try:
            response = await upstream.send("POST" if body else method, body, headers, call.token, waits)
            try:
                self._take_headers(response)
                if (
                    response.status == 200
                    and media_type(response.headers.get("Content-Type", "")) == EVENT_STREAM
                ):
                    return await self._relay_events(response, endless)
                return await self._relay_body(response)
            finally:
                _let_go(response, reusable=call.closed)
        except FAILURES as error:
            raise fault_of(error) from None
        except sse.EventTooLarge:
            raise upstream.too_large() from None

    def _take_headers(self, response: Response) -> None:
        call = self._call
        if not call.modern and (session := response.headers.get("Mcp-Session-Id")):
            self.headers["Mcp-Session-Id"] = call.seals.seal_handle(handles.SESSION, session)
        if response.status >= 400 and response.headers.get("Retry-After", "").isdecimal():
            self.headers["Retry-After"] = response.headers["Retry-After"]

    async def _relay_body(self, response: Response) -> web.Response:
        call, status = self._call, response.status
        raw = await call.route.upstream.body(response)
        if status < 300 and not call.message.expects_reply:
            await call.close("ok" if call.message.method == END_SESSION else "accepted", status, _PASS)
            return web.Response(status=status, headers=self.headers)
        try:
            *earlier, last = examined = sorted(await replies.examine(call, raw), key=_is_last)
            if status < 400 and last.outcome is None and not last.is_error:
                raise UpstreamFault("invalid", "the upstream's reply does not answer this request")
        except UpstreamFault:
            if status < 400:
                raise
            raise _http_error(call, status, raw) from None
        kept = [reply for reply in earlier if await self._record(reply)]
        await self._close(last, last.outcome or "error", status)
        body = last.inspection.wire
        if len(examined) > 1 or raw.lstrip()[:1] == b"[":
            body = jsontext.array(reply.inspection.wire for reply in (*kept, last))
        return web.Response(status=status, body=body, headers={"Content-Type": JSON, **self.headers})

    async def _relay_events(self, response: Response, endless: bool) -> web.StreamResponse:
        call, content, framer = self._call, response.content, self._call.route.upstream.framer()
        self.headers |= _STREAM_HEADERS
        if endless:
            response.stop_timers()
        while not content.at_eof():
            if not content.is_eof():
                await self.write(b"")
            chunk = response.arrived() or await self._next_chunk(content, endless)
            if endless or self.stream:
                self._check_still_allowed(endless)
            for event in framer.feed(chunk):
                released = await self._release(event)
                if call.closed:
                    return await self.finish(released)
                await self.write(released)
        # A legacy server may hang up on purpose, for the client to resume with GET.
        if call.message.expects_reply and not (self._resumable and not call.modern):
            raise UpstreamFault("invalid", "the upstream's stream ended before its reply")
        await call.close("accepted", 200, _PASS)
        return await self.finish(b"")

    async def _next_chunk(self, content: aiohttp.StreamReader, endless: bool) -> bytes:
        expires_in = self._call.token.expires - time.time() if endless else KEEP_ALIVE_SECONDS
        try:
            async with asyncio.timeout(min(KEEP_ALIVE_SECONDS, expires_in)) as quiet:
                return await content.readany()
        except TimeoutError:
            if not quiet.expired():
                raise
        await self.write(sse.KEEP_ALIVE)
        return b""

    def _check_still_allowed(self, endless: bool) -> None:
        if endless and time.time() >= self._call.token.expires:
            expiry = Refusal("token.expired", "the token has expired; open the stream again with a new one")
            expiry.decision, expiry.outcome = "pass", "ok"
            raise expiry
        self._reauthorize(self._call)

    async def _release(self, event: sse.Event) -> bytes:
        """What the caller gets for this event."""
        if event.fields.get(b"event") == b"endpoint":
            reason = "the upstream speaks the HTTP+SSE transport of 2024-11-05, which is not served"
            raise UpstreamFault("invalid", reason, rule="version.http_sse")
        self._resumable |= b"id" in event.fields
        # A client that loses an id resumes from the one before.
        fields = {key: text for key, text in event.fields.items() if key == b"event" or self._is_clean(text)}
        if not (clean := fields == event.fields and self._is_clean(event.asides)):
            await self._call.record("message", _DROPPED)
        data = b""
        if event.is_message:
            try:
                examined = await replies.examine(self._call, event.data)
            except UpstreamFault as fault:  # clients skip what they cannot read, and so do we
                fault.decision = "modify"
                await self._call.record("message", verdicts.of_refusal(self._call, fault, None))
                return b""
            texts = [
                reply.inspection.wire for reply in sorted(examined, key=_is_last) if await self._record(reply)
            ]
            data = jsontext.array(texts) if len(texts) > 1 else b"".join(texts)
        elif event.fields.get(b"event", b"") not in (b"message", b""):
            return sse.KEEP_ALIVE  # no client reads an event of another type
        return event.raw if clean and data == event.data else sse.compose(fields, data)

    def _is_clean(self, raw: bytes) -> bool:
        text = raw.decode(errors="replace")
        return not text or self._call.quote(text) == text

    async def _record(self, reply: Reply) -> bool:
        """Whether the message may be released."""
        call = self._call
        if reply.outcome and not call.closed:
            await self._close(reply, reply.outcome, 200)
        elif reply.refusal:
            await call.record(
                "message", verdicts.of_refusal(call, reply.refusal, reply.inspection), reply.inspection
            )
        elif reply.has_content:
            fields = verdicts.of_inspection(call, reply.inspection, reply.clearance, "results")
            await call.record("message", fields, reply.inspection)
        return not reply.refusal

    async def _close(self, reply: Reply, outcome: Outcome, status: int) -> None:
        if reply.refusal:
            reply.refusal.outcome, self.withheld = outcome, reply.inspection
            raise reply.refusal
        fields = verdicts.of_inspection(self._call, reply.inspection, reply.clearance, "results")
        await self._call.close(outcome, status, fields, reply.inspection)

    async def write(self, data: bytes) -> None:
        """Waits while the caller is slow, which in turn slows the upstream."""
        try:
            if self.stream is None:
                self.stream = web.StreamResponse(headers=self.headers)
                await self.stream.prepare(self._request)
            if data:
                await self.stream.write(data)
        except ConnectionError:
            raise CallerLeft from None

    async def finish(self, data: bytes) -> web.StreamResponse:
        if self.stream is None:  # the whole stream arrived at once, and can leave at once
            return web.Response(body=data, headers=self.headers)
        with suppress(ConnectionError):
            await self.stream.write_eof(data)
        return self.stream


def _is_last(reply: Reply) -> bool:
    return reply.outcome is not None


def _accept(call: Call) -> str:
    sent = call.headers.get("accept", BOTH).lower()
    if (JSON in sent) == (EVENT_STREAM in sent) or "*/*" in sent:
        return BOTH
    return JSON if JSON in sent else EVENT_STREAM


def _http_error(call: Call, status: int, body: bytes) -> UpstreamFault:
    """A 4xx keeps its status: on 404 a client starts a session, on 400 it tries an older revision."""
    text = call.quote(body.decode(errors="replace"))
    reason = f"the upstream answered {status}: {' '.join(text.split())[:200]}".removesuffix(": ")
    return UpstreamFault("error", reason, status=status if status < 500 else 502)


def _let_go(response: Response, reusable: bool) -> None:
    """A connection is kept only after the call's own reply, and only if the stream soon ends."""

    async def drain() -> None:
        with closing(response), suppress(*FAILURES):
            await asyncio.wait_for(response.content.readany(), DRAIN_SECONDS)

    if not reusable:
        response.abort()
    elif not response.content.is_eof():
        task = asyncio.create_task(drain())
        _draining.add(task)
        task.add_done_callback(_draining.discard)
    else:
        response.close()
