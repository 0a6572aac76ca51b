"""A conversation over HTTP: in a session of Streamable HTTP, or on the HTTP+SSE transport of 2024-11-05."""

import asyncio
import math
from contextlib import suppress

from msgspec import structs
from yarl import URL

from gateway.protocol.messages import BOTH, END_SESSION, EVENT_STREAM, STREAM
from gateway.refusal import Refusal, upstream_fault
from gateway.upstream.conversation import Conversation, Inbox
from gateway.upstream.http import HttpTransport
from gateway.upstream.pieces import Rejected, taken_apart
from gateway.upstream.transport import OWN_REQUEST_SECONDS, SESSION, VERSION, Outgoing, Reply
from infra.http import same_origin
from infra.tasks import in_background

RECONNECT_SECONDS = 1

_FORGOTTEN = upstream_fault("unreachable", "the upstream has ended the session")


class _HttpPipe:
    def __init__(self, http: HttpTransport, conversation: Conversation, outgoing: Outgoing) -> None:
        self._http, self._conversation = http, conversation
        self._latest = outgoing  # whose credential our own requests carry
        self._headers: dict[str, str] = {"Accept": BOTH}
        self._url: URL | None = None
        self._listening: asyncio.Task[None] | None = None
        self._told: asyncio.Task[None] | None = None

    def write(self, data: bytes, outgoing: Outgoing, inbox: Inbox | None) -> None:
        self._latest = outgoing
        task = in_background(self._post(data, outgoing, inbox, self._told))
        if inbox:
            inbox.reader = task
        else:
            self._told = task

    def _own(self, method: str, data: bytes = b"", **headers: str) -> Outgoing:
        """The inbox keeps the caller's deadlines, since a request may outlast one round of its call."""
        version = {VERSION: self._conversation.version} if self._conversation.version else {}
        seconds = math.inf if data else OWN_REQUEST_SECONDS
        hold, headers = self._latest.hold.another(), self._headers | version | headers
        return structs.replace(
            self._latest,
            method=method,
            body=data,
            headers=headers,
            hold=hold,
            seconds=seconds,
            idle_seconds=seconds,
        )

    async def _post(
        self, data: bytes, outgoing: Outgoing, inbox: Inbox | None, after: asyncio.Task[None] | None
    ) -> None:
        try:
            if after and not after.done():
                await asyncio.wait([after])  # `initialized` must arrive before the first request
            async with asyncio.timeout(None if inbox else OWN_REQUEST_SECONDS):
                await self._exchange(self._own(outgoing.method if inbox else "", data), inbox)
        except (Refusal, Rejected) as failure:
            if inbox:
                inbox.fail(failure.with_traceback(None))
            if isinstance(failure, Rejected) and self._has_expired(failure):
                # Other requests may have run, so only a rejection of its own lets one be sent again.
                self._conversation.end(_FORGOTTEN, spares_requests=isinstance(self, SessionPipe))
        except TimeoutError:
            pass

    def _has_expired(self, rejection: Rejected) -> bool:
        return bool(self._conversation.version) and rejection.is_of_session

    async def _exchange(self, outgoing: Outgoing, inbox: Inbox | None) -> None:
        raise NotImplementedError

    async def _pour(self, reply: Reply, outgoing: Outgoing, inbox: Inbox | None) -> str:
        """Delivers a reply's messages, up to the inbox's answer. Gives the id of its last event."""
        last_id = b""
        try:
            while not (inbox and inbox.answered) and (frame := await reply.read()):
                if reply.status >= 400:
                    raise Rejected(reply.status, reply.headers, frame.data)
                last_id = frame.event.fields.get(b"id", last_id) if frame.event else b""
                for message in taken_apart(frame.data, outgoing.hold.limits):
                    self._conversation.deliver(message, inbox)
                outgoing.hold.settle()
        finally:
            reply.close(answered=not inbox or inbox.answered)
            outgoing.hold.close()
        return last_id.decode(errors="replace")

    def close(self) -> None:
        if self._listening:
            self._listening.cancel()


class SessionPipe(_HttpPipe):
    async def _exchange(self, outgoing: Outgoing, inbox: Inbox | None) -> None:
        reply = await self._http.send(outgoing)
        if not self._conversation.version and (session := reply.headers.get(SESSION)):
            self._headers[SESSION] = session
        # A server may hang up on purpose, for its client to resume with GET.
        while (last_id := await self._pour(reply, outgoing, inbox)) and inbox and not inbox.answered:
            await asyncio.sleep(RECONNECT_SECONDS / 10)
            reply = await self._http.send(outgoing := self._own(STREAM, b"", **{"Last-Event-ID": last_id}))
            if reply.status >= 400:  # the request has run, and must not be taken for one that was rejected
                reply.close(answered=False)
                raise upstream_fault("error", f"the upstream answered {reply.status} to resuming its reply")
        if inbox and not inbox.answered:
            raise upstream_fault("invalid", "the upstream's reply does not answer this request")

    def listen(self) -> None:
        """Opens the stream on which a server with sessions sends news, and requests of its own."""

        async def listen() -> None:
            with suppress(Refusal, Rejected):
                while (
                    reply := await self._http.send(outgoing := self._own(STREAM, Accept=EVENT_STREAM))
                ).streamed:
                    await self._pour(reply, outgoing, None)
                    await asyncio.sleep(RECONNECT_SECONDS)
                reply.close(answered=False)

        self._listening = in_background(listen()) if SESSION in self._headers else None

    def close(self) -> None:
        async def leave() -> None:
            with suppress(Refusal):
                (await self._http.send(self._own(END_SESSION))).close(answered=True)

        super().close()
        if SESSION in self._headers:
            in_background(leave())


class EventPipe(_HttpPipe):
    """Everything arrives on one stream, whose first event says where to post."""

    async def open(self) -> None:
        reply = await self._http.send(outgoing := self._own(STREAM, Accept=EVENT_STREAM), names_endpoint=True)
        try:
            self._url = await asyncio.wait_for(self._endpoint(reply), OWN_REQUEST_SECONDS)
        except BaseException as failure:
            reply.close(answered=False)
            raise Rejected(504, {}) if isinstance(failure, TimeoutError) else failure from None
        self._listening = in_background(self._listen(reply, outgoing))

    async def _endpoint(self, reply: Reply) -> URL:
        while reply.streamed and (frame := await reply.read()):
            if frame.event and frame.event.fields.get(b"event") == b"endpoint":
                with suppress(ValueError):
                    url = self._http.url.join(URL(frame.event.data.decode().strip()))
                    if same_origin(url, self._http.url):
                        return url
                raise upstream_fault("invalid", "the upstream's stream names an endpoint on another origin")
            if frame.data:
                break
        raise Rejected(reply.status, reply.headers)

    async def _listen(self, reply: Reply, outgoing: Outgoing) -> None:
        failure: Refusal | Rejected = upstream_fault("unreachable", "the upstream ended its stream")
        try:
            await self._pour(reply, outgoing, None)
        except Refusal as refusal:
            failure = refusal.with_traceback(None)
        self._conversation.end(failure)

    async def _exchange(self, outgoing: Outgoing, inbox: Inbox | None) -> None:
        await self._pour(await self._http.send(outgoing, self._url), outgoing, None)
