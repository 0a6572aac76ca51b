"""Many requests over one stateful connection to a server: a child, an SSE stream or a legacy session.

Each request gets an id and a progress token of ours, and what the server sends goes to the right caller.
"""

import asyncio
import itertools
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from msgspec import Raw

from gateway.protocol.jsontext import Members, encode, members, parsed, size_of
from gateway.protocol.messages import META
from gateway.refusal import DENIED, METHOD_NOT_FOUND, Refusal, over_limit, too_slow
from gateway.upstream import pieces
from gateway.upstream.pieces import SILENCE, Pieces, Rejected
from gateway.upstream.transport import QUIET_SECONDS, Outgoing

MAX_QUESTIONS = 100  # that a server has asked and nobody has answered

SUBSCRIPTION = META + "subscriptionId"
# The news that a list has changed, and the name under which a modern subscription asks for it.
LIST_CHANGES = {
    f"notifications/{noun}/list_changed": f"{noun}ListChanged" for noun in ("tools", "prompts", "resources")
}
NEWS = frozenset({"notifications/resources/updated", *LIST_CHANGES})


class Pipe(Protocol):
    """Carries a conversation. It gives what arrives to `Conversation.deliver`, and its failure to `end`."""

    def write(self, data: bytes, outgoing: Outgoing, inbox: "Inbox | None") -> None: ...

    def close(self) -> None: ...


class Inbox:
    """What the server has sent for one request or listener, and its caller has yet to read."""

    def __init__(self, outgoing: Outgoing, own_id: int | None) -> None:
        self.own_id, self.answered = own_id, False
        self.address(outgoing, {})
        self.reader: asyncio.Task[None] | None = None  # where the request has a response of its own
        self._messages: deque[tuple[Members, int]] = deque()
        self._bytes = 0
        self._silent = 0.0  # seconds since the last message
        self._failure: Refusal | Rejected | None = None
        self._waiter: asyncio.Future[None] | None = None

    def address(self, outgoing: Outgoing, request: Members, token: Any = None) -> None:
        """Says which request of the caller's the messages are now for."""
        self.outgoing, self._id, self._token = outgoing, request.get("id"), token
        self._deadline = math.inf if outgoing.endless else time.monotonic() + outgoing.seconds

    def put(self, message: Members) -> None:
        limits, size = self.outgoing.hold.limits, size_of(message)
        self.answered |= pieces.is_answer(message)
        # Holding the server back would hold back the conversation's other callers too.
        if self._bytes > limits.body_bytes or len(self._messages) >= limits.stream_events:
            return self.fail(
                over_limit("stream_events", limits.stream_events, "what the caller has yet to read", 502)
            )
        self._messages.append((message, size))
        self._bytes += size
        return self._wake()

    def fail(self, failure: Refusal | Rejected) -> None:
        self._failure = self._failure or failure
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def get(self) -> Members:
        """The next message, with the caller's own id and token; or `SILENCE` after a while without one."""
        if not self._messages:
            await self._wait()
            if not self._messages:
                return SILENCE
        message, size = self._messages.popleft()
        self._bytes -= size
        await self.outgoing.hold.cover(size)
        if pieces.is_answer(message):
            return message | {"id": self._id}
        params = members(message.get("params"))
        if "progressToken" in params:
            own = params | {"progressToken": self._token}
            return SILENCE if self._token is None else message | {"params": own}
        if self.own_id and SUBSCRIPTION in (meta := members(params.get("_meta"))):
            return message | {"params": params | {"_meta": meta | {SUBSCRIPTION: self._id}}}
        return message

    async def _wait(self) -> None:
        if not self._failure:
            loop = asyncio.get_running_loop()
            idle = math.inf if self.outgoing.endless else self.outgoing.idle_seconds - self._silent
            seconds = min(QUIET_SECONDS, idle, self._deadline - time.monotonic())
            self._waiter, timer = loop.create_future(), loop.call_later(max(0, seconds), self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
            self._silent = 0 if self._messages else self._silent + seconds
            if not self._messages and not self._failure and seconds < QUIET_SECONDS:
                raise too_slow("idle" if seconds == idle else "total")
        if (failure := self._failure) and not self._messages:
            raise replace(failure)


class Conversation:
    """`private` unless several people share it, in which case only what names its request is handed on."""

    pipe: Pipe
    _latest: Outgoing  # whose credential the conversation's own messages carry

    def __init__(self, private: bool, offers_roots: bool) -> None:
        self.version = ""  # once the server has agreed to one
        self.greeting: Members = {}  # what a legacy server said about itself
        self.ended, self.used = False, time.monotonic()
        self.private, self._offers_roots = private, offers_roots
        self._ids = itertools.count(1)
        self._requests: dict[int, Inbox] = {}
        self._listeners: list[Inbox] = []
        self._questions: dict[bytes, Inbox | None] = {}  # the server's own requests by id, and who got each
        self._unheard: deque[Members] = deque(maxlen=MAX_QUESTIONS)  # those that came while nobody listened

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self._listeners)

    @property
    def has_calls(self) -> bool:
        return any(not inbox.outgoing.endless for inbox in self._requests.values())

    def ask(self, request: Members, outgoing: Outgoing) -> Inbox:
        """Sends a request. Its inbox must be given to `finish`."""
        self._latest, own_id = outgoing, next(self._ids)
        inbox = self._requests[own_id] = Inbox(outgoing, own_id)
        params = members(request.get("params"))
        meta = members(params.get("_meta"))
        inbox.address(outgoing, request, meta.get("progressToken"))
        if "progressToken" in meta:
            request = request | {"params": params | {"_meta": meta | {"progressToken": own_id}}}
        self.pipe.write(encode(request | {"id": own_id}), outgoing, inbox)
        while self._unheard and outgoing.method == "tools/call":
            inbox.put(self._unheard.popleft())
        return inbox

    def listen(self, outgoing: Outgoing) -> Inbox:
        """An inbox for what the server sends of its own accord. It must be given to `finish`."""
        self._listeners.append(inbox := Inbox(outgoing, None))
        while self._unheard and not outgoing.modern:
            inbox.put(self._unheard.popleft())
        return inbox

    def tell(self, message: Members, outgoing: Outgoing) -> None:
        """Sends a notification, or the answer to a request that the server has made."""
        if "method" not in message:
            if (question := encode(parsed(message.get("id")))) not in self._questions:
                return
            del self._questions[question]
        self.pipe.write(encode(message), outgoing, None)

    def finish(self, inbox: Inbox) -> None:
        """Forgets an inbox, and cancels its request if that is still running."""
        self.used = time.monotonic()
        if inbox.own_id is None:
            self._listeners.remove(inbox)
        elif self._requests.pop(inbox.own_id, None) and not inbox.answered:
            if not self.ended:
                notice = pieces.request("notifications/cancelled", {"requestId": inbox.own_id})
                self.tell(notice, inbox.outgoing)
                for question in [each for each, asked in self._questions.items() if asked is inbox]:
                    self.tell(pieces.error(Raw(question), DENIED, "the caller has left"), inbox.outgoing)
            if inbox.reader:
                inbox.reader.cancel()

    async def messages(self, inbox: Inbox) -> Pieces:
        """All that the inbox gets, up to its answer."""
        try:
            if inbox.outgoing.endless:
                yield SILENCE  # so that the stream begins
            while not pieces.is_answer(message := await inbox.get()):
                yield message
            yield message
        finally:
            self.finish(inbox)

    async def answer_to(self, method: str, params: Any, outgoing: Outgoing) -> Members:
        """Asks something on the gateway's own account."""
        inbox = self.ask(pieces.request(method, params, 0), outgoing)
        try:
            while not pieces.is_answer(message := await inbox.get()):
                if "id" in message:
                    self._unheard.append(message)
            return message
        finally:
            self.finish(inbox)

    def deliver(self, message: Members, related: Inbox | None = None) -> None:
        """Hands a message of the server's to its caller. `related` is whose response it came in, if any."""
        method = parsed(message.get("method"))
        if method is None:
            if inbox := self._named(message.get("id")) or (related if "error" in message else None):
                inbox.put(message)
            return
        params = members(message.get("params"))
        if method == "notifications/cancelled":
            self._questions.pop(encode(parsed(params.get("requestId"))), None)
        if "id" in message:
            self._deliver_question(str(method), message, related)
        elif named := params.get("progressToken") or members(params.get("_meta")).get(SUBSCRIPTION):
            if inbox := self._named(named):
                inbox.put(message)
        elif str(method) in NEWS:
            for inbox in self._listeners:
                inbox.put(message)
        elif self.private and (inbox := related or self._likeliest()):
            inbox.put(message)

    def _deliver_question(self, method: str, message: Members, related: Inbox | None) -> None:
        welcome = self.private and (method != "roots/list" or self._offers_roots)
        if method == "ping" or not welcome or len(self._questions) >= MAX_QUESTIONS:
            refusal = pieces.error(message["id"], METHOD_NOT_FOUND, "this is not offered to the server")
            return self.pipe.write(
                encode(pieces.result(message["id"], {}) if method == "ping" else refusal), self._latest, None
            )
        inbox = self._questions[encode(parsed(message["id"]))] = related or self._likeliest()
        return inbox.put(message) if inbox else self._unheard.append(message)

    def _named(self, own_id: Any) -> Inbox | None:
        with suppress(ValueError, TypeError, OverflowError):
            return self._requests.get(int(parsed(own_id)))
        return None

    def _likeliest(self) -> Inbox | None:
        """Whom a message that names no request is for: the newest call, or else a legacy caller's stream."""
        calls = (
            each for each in reversed(self._requests.values()) if not (each.outgoing.endless or each.answered)
        )
        streams = (each for each in reversed(self._listeners) if not each.outgoing.modern)
        return next(itertools.chain(calls, streams), None)

    def end(self, failure: Refusal | Rejected, spares_requests: bool = False) -> None:
        """Closes the pipe, and fails whatever is open."""
        if not self.ended:
            self.ended = True
            self.pipe.close()
            for inbox in (*(() if spares_requests else self._requests.values()), *self._listeners):
                inbox.fail(failure)
