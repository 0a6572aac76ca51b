"""Takes one call through the six decisions. The decisions are in `exchange/`; all of the waiting is here."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

from gateway import links, neighbours, threads
from gateway.approvals.guard import Guard
from gateway.audit.call import CallRecord
from gateway.catalogue.definitions import NO_TOOL, Definition
from gateway.catalogue.lookup import find_tool
from gateway.client import STREAM_HEADERS, Client
from gateway.connections import stand_by
from gateway.exchange import arguments, authorization, version
from gateway.exchange.answers import Answer, gentle_status, refused
from gateway.exchange.received import Received, receive
from gateway.exchange.release import Release, release, unusable
from gateway.exchange.values import Authorized, Caller, Cleared, Opened, Request
from gateway.identity.secret import Secret
from gateway.identity.verifier import Token
from gateway.inspection import handles
from gateway.inspection.inspector import DeepScan
from gateway.policy.rates import Allowance
from gateway.policy.snapshot import ServedRoute
from gateway.protocol import messages, sse
from gateway.protocol.messages import (
    END_SESSION,
    JSON,
    QUIET,
    RESPONSE,
    SUBSCRIPTIONS,
    Frame,
    Message,
)
from gateway.protocol.revisions import KNOWN_VERSIONS
from gateway.refusal import (
    INTERNAL_ERROR,
    Refusal,
    UpstreamFault,
    too_slow,
    unavailable,
    unrecordable,
    upstream_fault,
)
from gateway.registry import Registry
from gateway.upstream.credentials import Issued
from gateway.upstream.transport import VERSION, Reply
from infra.state import StateUnavailable
from schemas.errors import Unrecordable

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KEEP_ALIVE = Release([], sse.KEEP_ALIVE)


class Relay:
    def __init__(self, registry: Registry, route: ServedRoute, client: Client) -> None:
        self._registry, self._client = registry, client
        self._in_force = in_force = registry.in_force
        self._route = route
        self._record = CallRecord(in_force.snapshot, self._route, in_force.recorder, registry.clock)
        self._task = asyncio.current_task()
        self._interruption: Refusal | None = None
        self._generation = registry.control.generation  # of the control state that it was authorized under
        # The values that a refusal, or a change of policy, needs. Each is set once its step has passed.
        self._message = Message.bodiless(client.method)
        self._token: Token | None = None
        self._modern = True
        self._tool = ""
        self._caller: Caller | None = None
        self._rounds = 0  # that its client has waited for a person
        self._counted: Sequence[Allowance] = ()  # the rate limits that it has counted against
        self.call: Authorized | None = None
        self.ending: Refusal | None = None  # what the caller is to get in place of the server's next message
        self._cleared: Cleared | None = None
        self._guard: Guard | None = None
        self._headers: dict[str, str] = {}  # of the server's reply, as the caller gets them

    @property
    def is_subscription(self) -> bool:
        return self._message.method in SUBSCRIPTIONS

    @property
    def _deep(self) -> DeepScan | None:
        return self._in_force.deep if self._route.settings.wait_for_deep else None

    async def serve(self, admitted: tuple[Request, Token] | None = None) -> Answer:
        """However the call ends, it has a closing event before the caller has an answer.

        An endpoint gives each route its part of a request `admitted`, with the first two decisions taken.
        """
        try:
            if admitted:
                self._note_token(admitted[1])
                self._turn_to(self._route, admitted[0])
                self._count_as_open()
            return await self._serve_request(*admitted or await self._admit())
        except Refusal as raised:
            refusal = replace(raised)  # a copy has no traceback, which would keep this frame and its messages
        except Unrecordable:
            refusal = unrecordable()
        except StateUnavailable as error:
            logger.warning("%s", error)
            refusal = unavailable("state.unavailable", "this call needs the shared state, which is away")
        except asyncio.CancelledError:
            if not (self._interruption and self._task and self._task.uncancel() == 0):
                self._abandon()
                raise
            refusal = self._interruption
        except Exception:
            logger.exception("a call failed inside the gateway")
            refusal = Refusal(
                "gateway.fault", "the gateway failed; see its log", status=500, code=INTERNAL_ERROR
            )
        finally:
            self._registry.open_calls.discard(self)
        answer, refusal = await asyncio.shield(self._refuse(refusal))
        return (
            await self._link(refusal, self._caller)
            if isinstance(refusal, links.Link) and self._caller
            else answer
        )

    async def _admit(self) -> tuple[Request, Token]:
        # The token is read first only so that a refusal at the first step is recorded under its person.
        token = await self._verify_token()

        self._record.step = "version"
        request = await self._read_request(token)

        self._record.step = "identity"
        if isinstance(token, Refusal):
            raise replace(token)
        return request, token

    async def _serve_request(self, request: Request, token: Token) -> Answer:
        record, route, as_sent = self._record, self._route, request
        self._caller = caller = authorization.identify(route, token)
        if "requestState" in self._message.params:
            request, self._rounds = links.resume(request)
            self._message = request.message

        record.step = "authorization"
        if (worker := self._other_worker(request, caller)) is not None:
            return await self._hand_on(worker, as_sent)
        if route.connects and request.message.target == stand_by.CONNECT_TOOL:
            return await self._connect(request, caller)
        call = await self._authorize(request, caller)
        if route.connects:
            server = self._in_force.servers[route.name]
            await server.credentials.issue(token)
            call = await stand_by.with_real_session(call, server, self._registry.shared)
        self.call = call
        tool = await find_tool(self._registry, self._in_force, call) if self._tool else NO_TOOL
        # Listing the tools may have shown, just now, that the server needs a session.
        if (worker := self._other_worker(request, caller)) is not None:
            return await self._hand_on(worker, as_sent)

        record.step = "arguments"
        if arguments.header_fault(request, tool):
            tool = await find_tool(self._registry, self._in_force, call, refresh=True)
            if fault := arguments.header_fault(request, tool):
                raise replace(fault)
        raw = request.message.raw
        restores_deeply = self._deep is not None and b"CUSTOMS-" in raw
        cleared = await self._run(len(raw), arguments.clear, call, tool, self._deep, deep=restores_deeply)
        server = self._in_force.servers[route.name]
        credential = await server.credential(caller.token)
        record.secrets.append(credential.secret)
        if route.may_link or self._in_force.snapshot.holds.contains_someone:
            self._guard = await Guard.admitting(self._in_force, cleared, record)

        record.step = "audit"
        record.note_request(request.message, request.headers, self._tool, tool.pinned is not None)
        await record.request(cleared)

        record.step, record.forwarded, self._cleared = "results", True, cleared
        if request.message.method == "notifications/cancelled":
            neighbours.cancel(self._registry.open_calls, call)
        outgoing = server.outgoing(cleared, credential, self._client.hold, self._registry.clock.time())
        reply = await server.send(outgoing)
        try:
            return await self._relay(reply, credential)
        finally:
            reply.close(answered=record.closed)

    async def _verify_token(self) -> Token | Refusal:
        header = self._client.headers.get("authorization")
        try:
            token = await self._in_force.verifier.verify(header, self._route.audiences)
        except Refusal as refusal:
            self._record.secrets.append(Secret(header or ""))
            return replace(refusal)
        self._note_token(token)
        return token

    def _note_token(self, token: Token) -> None:
        self._token = token
        self._record.secrets.append(token.secret)
        self._record.note_caller(token.principal)
        self._client.hold.person = token.principal.owner
        self._client.hold.route = self._route.name or self._route.uri

    def _turn_to(self, route: ServedRoute, request: Request) -> None:
        """From here on, the call is this request to this route."""
        self._route, self._message, self._modern = route, request.message, request.modern
        self._record.note_route(route)

    def _certain_refusal(self, token: Token | Refusal) -> Refusal | None:
        return authorization.certain_refusal(self._route, token, self._registry.control.get)

    def _count_as_open(self) -> None:
        self._registry.open_calls.add(
            self, self._client.hold.person, self._in_force.snapshot.limits.open_calls
        )

    def _other_worker(self, request: Request, caller: Caller) -> int | None:
        """The worker that holds the call's conversation, unless this one is to serve it."""
        route, workers = self._route, self._registry.workers
        if workers.count == 1 or self._client.handed_on:
            return None
        converses = request.modern and self._in_force.servers[route.name].transport.converses
        opened = authorization.open_handles(route, request, caller)
        home = workers.home_of(route, opened, caller.token.principal.owner, converses)
        return None if home == workers.own else home

    async def _hand_on(self, worker: int, request: Request) -> Answer:
        self._record.delegate()
        try:
            return await self._registry.workers.hand_on(worker, self._route, request, self._client)
        except UpstreamFault:
            self._record.closed = False
            raise unavailable("gateway.worker", "the worker that serves this call is away", 1) from None

    def _run(self, size: int, work: Callable[..., T], *arguments: Any, deep: bool = False) -> Awaitable[T]:
        return threads.run(self._client.hold.person, size, work, *arguments, deep=deep)

    async def _read_request(self, token: Token | Refusal) -> Request:
        client, limits = self._client, self._in_force.snapshot.limits
        try:
            if client.method == "POST":
                raw = await client.read(partial(self._certain_refusal, token))
                self._message = await self._run(len(raw), messages.parse, raw, limits)
        finally:
            client.check()  # after the body, so that its refusal can name the request's id
        if self._token:  # only verified callers count, so that strangers cannot crowd them out
            self._count_as_open()
        request = version.check(self._route, self._message, client.headers)
        self._modern = request.modern
        return request

    async def _authorize(self, request: Request, caller: Caller) -> Authorized:
        route, message, principal = self._route, request.message, caller.token.principal
        opened = authorization.open_handles(route, request, caller)
        self._tool = opened.tool
        if labels := route.policy.labels(message.method, message.target):
            self._record.note(labels=labels)
        call = self._decide(request, caller, opened)
        self._record.note_grant(call.permit)
        if call.permit.rate_limits and message.target:
            self._counted = await self._registry.rates.admit(
                call.permit.rate_limits, principal, opened.tool or message.target
            )
        if message.method == "initialize" and (
            route.may_link or self._in_force.snapshot.holds.is_contained(principal)
        ):
            await links.note_greeting(self._registry.shared, principal, message)
        return call

    def _decide(self, request: Request, caller: Caller, opened: Opened) -> Authorized:
        """Authorizes the call, and notes what a candidate policy or an observed one would have said."""
        route, record, principal = self._route, self._record, caller.token.principal
        record.shadow = None
        if route.shadow:
            record.shadow = authorization.try_shadow(route.shadow, principal, request.message, opened.tool)
        call = authorization.authorize(route, request, caller, opened, self._registry.control.get)
        record.shadow = record.shadow or call.permit.observed
        return call

    async def _connect(self, request: Request, caller: Caller) -> Answer:
        """Serves the tool that gives a link, to any agent that may list the server's tools."""
        listing = structs.replace(request.message, method="tools/list", target="")
        await self._authorize(structs.replace(request, message=listing), caller)
        await self._in_force.servers[self._route.name].credentials.issue(caller.token)
        self._record.note_request(self._message, request.headers, "", pinned=False)
        await self._record.close("ok", 200, {"decision": "pass", "reason": "the account is connected"})
        return stand_by.connected(self._message, self._modern)

    async def _link(self, link: links.Link, caller: Caller) -> Answer:
        if not self._record.forwarded:
            await self._registry.rates.refund(self._counted)
        asked, principal = (link, self._message, self._modern), caller.token.principal
        answer = stand_by.answer(*asked, caller)
        return answer or await links.answer(*asked, self._rounds, principal, self._registry)

    async def _relay(self, reply: Reply, credential: Issued) -> Answer:
        """The one loop that records, and then releases."""
        record, client, asked, headers = self._record, self._client, self._message, self._headers
        self._take_headers(reply)
        record.note_server(
            reply.headers.get(VERSION) if reply.headers.get(VERSION) in KNOWN_VERSIONS else None
        )
        if not reply.streamed and reply.status < 300 and not asked.expects_reply:
            outcome, status = ("ok", reply.status) if asked.method == END_SESSION else ("accepted", 202)
            await record.close(outcome, status, {"decision": "pass"})  # type: ignore[arg-type]
            return Answer(status, b"", headers)
        headers |= STREAM_HEADERS if reply.streamed else {"Content-Type": JSON}
        if reply.streamed and not reply.arrived:
            await client.stream(headers, b"")
        resumable, status = False, gentle_status(reply.status, asked, self._modern)
        while frame := await reply.read():
            client.hold.keep_result()
            if self._route.connects and self.is_subscription:
                await self._still_connected()
            released = _KEEP_ALIVE if frame is QUIET else await self._release(frame, credential.secret)
            if self._guard:
                await self._guard.before_release(released)
            for verdict in released.verdicts:
                if isinstance(verdict, Refusal):
                    await record.omission(verdict)
                elif verdict.has_content:
                    await record.result(verdict, status)
            if released.refusal:
                raise replace(released.refusal)
            if record.closed:
                return Answer(status, released.data, headers)
            resumable |= bool(frame.event and b"id" in frame.event.fields)
            await client.stream(headers, released.data)
            del frame, released  # a stream may now be silent for hours
            client.hold.settle()
        # A legacy server may hang up on purpose, for the client to resume with GET.
        if asked.expects_reply and not (resumable and not self._modern):
            raise upstream_fault("invalid", "the upstream's stream ended before its reply")
        await record.close("accepted", 200, {"decision": "pass"})
        return Answer(200, b"", headers)

    def _take_headers(self, reply: Reply) -> None:
        assert self._cleared
        if not self._modern and (session := reply.headers.get("mcp-session-id")):
            self._headers["Mcp-Session-Id"] = self._cleared.call.caller.seals.seal_handle(
                handles.SESSION, session
            )
        if reply.status >= 400 and reply.headers.get("retry-after", "").isdecimal():
            self._headers["Retry-After"] = reply.headers["retry-after"]

    async def _release(self, frame: Frame, secret: Secret) -> Release:
        if self.ending:
            raise replace(self.ending)
        cleared, size, deep = self._still_cleared(), len(frame.data), self._deep
        catalogue, scope = self._in_force.catalogues[cleared.call.route.name], cleared.call.caller.scope
        limits = self._in_force.snapshot.limits

        def read() -> tuple[list[Received], Release | None]:
            """Unless a list of tools has to be learnt first, one visit to a thread does it all."""
            received = (
                receive(frame.data, self._message, secret, limits) if frame.data or not frame.event else []
            )
            if deep or any(message.tools is not None or message.outdates_tools for message in received):
                return received, None
            return received, release(cleared, frame, received, {}, secret, None)

        try:
            received, released = await self._run(size, read)
            if released:
                return released
            served: dict[bytes, Definition] = {}
            for message in received:
                if message.tools is not None:
                    served |= await catalogue.learn(scope, message.tools)
                if message.outdates_tools:
                    catalogue.list_for(scope).stale = True
            work = (release, cleared, frame, received, served, secret, deep)
            return await self._run(size, *work, deep=deep is not None)
        except UpstreamFault as fault:
            return unusable(cleared, frame, fault, secret)

    def _still_cleared(self) -> Cleared:
        """The call under the policy in force now. It obeys a reload, a suspension or a quarantine."""
        assert self._cleared
        registry, call = self._registry, self._cleared.call
        token, generation = call.caller.token, registry.control.generation
        if self.is_subscription and registry.clock.time() >= token.expires:
            reason = "the token has expired; open the stream again with a new one"
            raise Refusal("token.expired", reason, decision="pass", outcome="ok")
        if registry.in_force is not self._in_force:
            self._in_force = in_force = registry.in_force
            self._record.note_policy(in_force.snapshot, in_force.recorder)
            if not (route := in_force.snapshot.find(self._route.endpoint, self._route.name)):
                raise Refusal("route.unknown", "this server is no longer served")
            in_force.verifier.check_still_trusted(token, route.audiences)
            self._route = route
        elif generation == self._generation:
            return self._cleared
        caller = authorization.identify(self._route, token)
        call = self._decide(call.request, caller, call.opened)
        self._cleared, self._generation = structs.replace(self._cleared, call=call), generation
        return self._cleared

    async def _still_connected(self) -> None:
        """A stream may stay open for hours, and must not outlast the person's consent."""
        try:
            await self._in_force.servers[self._route.name].credentials.issue(self._token)
        except links.Link:
            reason = "the person's connection has ended; open the stream again"
            raise Refusal("connection.ended", reason, decision="pass", outcome="ok") from None

    def review(self) -> None:
        """Ends the call if it is no longer allowed. Called once a second, however quiet the server."""
        try:
            if self._cleared and self._client.streaming:
                self._still_cleared()
                if not self.is_subscription and self._record.seconds > self._route.settings.timeouts.total:
                    raise too_slow("total")
        except Refusal as refusal:
            self.interrupt(replace(refusal))

    def interrupt(self, refusal: Refusal) -> None:
        """Ends the call from outside, wherever it is waiting."""
        if self._task and not self._interruption and not self._record.closed:
            self._interruption = refusal
            self._task.cancel()

    def _needs_event(self, rule: str) -> bool:
        if not self._record.begun:
            self._record.note_request(self._message, self._client.headers, self._tool, pinned=False)
        if self._record.closed:
            return False
        return self._token is not None or self._registry.strangers.gets_a_row(self._route.name, rule)

    def _abandon(self) -> None:
        if self._needs_event(rule := "request.abandoned"):
            first = (
                {} if self._record.begun else {"decision": "block", "rule": rule, "step": self._record.step}
            )
            # The worker that handed a call on also hangs up when an endpoint's list goes on without it.
            may_be_late = self._client.handed_on and self._route.endpoint
            reason = "the caller disconnected" + (", or its endpoint stopped waiting" if may_be_late else "")
            self._record.close("cancelled", 499, {"decision": "pass", "reason": reason, **first})

    async def _refuse(self, refusal: Refusal) -> tuple[Answer, Refusal]:
        """Records the refusal. Gives its answer, and the refusal as it was masked."""
        record, message, streaming = self._record, self._message, self._client.streaming
        if self._token and message.raw and not record.begun and not refusal.withheld:
            with suppress(Refusal):
                refusal = replace(
                    refusal, withheld=self._route.inspector.glance(message.raw, self._token.secret)
                )
        refusal = record.masked(refusal)
        answer = refused(refusal, message, self._modern)
        blocked_answer = self.call if message.method == RESPONSE and record.step == "arguments" else None
        try:
            if self._needs_event(refusal.rule):
                await record.refusal(refusal, 200 if streaming else 202 if blocked_answer else answer.status)
            if blocked_answer and await neighbours.decline(
                self._registry, blocked_answer, refusal, self._client.hold
            ):
                return Answer(202, b"", {}), refusal
        except Unrecordable:
            answer = refused(unrecordable(), message, self._modern)
        if streaming:
            return Answer(200, sse.message(answer.body) if message.expects_reply else b"", {}), refusal
        return structs.replace(answer, headers={**self._headers, **answer.headers}), refusal
