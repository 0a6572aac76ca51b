"""The transports that a route has. Each tries the caller's own revision, and translates only if it must."""

import asyncio
import time
from collections.abc import Hashable
from contextlib import aclosing
from functools import partial

import orjson
from cachetools import LRUCache
from msgspec import structs

from gateway.protocol import mirrors
from gateway.protocol.jsontext import Members, encode, get, members, parsed
from gateway.protocol.messages import (
    BOTH,
    CAPABILITIES_KEY,
    END_SESSION,
    META,
    STREAM,
    TARGETS,
    VERSION_KEY,
    Frame,
)
from gateway.protocol.revisions import LEGACY, MODERN, OLDEST
from gateway.refusal import Refusal, UpstreamFault, upstream_fault
from gateway.upstream import pieces
from gateway.upstream.children import Child, Nursery
from gateway.upstream.conversation import Conversation
from gateway.upstream.conversations import Conversations
from gateway.upstream.http import HttpTransport
from gateway.upstream.http_pipes import EventPipe, SessionPipe
from gateway.upstream.pieces import Pieces, Rejected, Whole, reply_of
from gateway.upstream.translation.sessions import (
    EVERY_CAPABILITY,
    OURSELVES,
    Session,
    session_of,
    translatable,
)
from gateway.upstream.translation.to_legacy import ToLegacy
from gateway.upstream.translation.to_modern import MAX_SESSIONS, Ask, ToModern
from gateway.upstream.transport import SESSION, VERSION, Outgoing, Reply
from schemas.config.routes import Program

REMEMBER_SECONDS = 600  # what a server speaks
SESSION_IDLE_SECONDS = 600
START_SECONDS = 120  # for a program, which may have to download itself first
# How long a program may ignore `server/discover` before it is sent `initialize` too.
DISCOVERY_SECONDS = 3

# The statuses with which a server turns away a revision, or a transport, that it does not have.
_TURNED_AWAY = (400, 404, 405, 406, 415, 422)
_DISCOVER = {"_meta": {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, META + "clientInfo": OURSELVES}}


def _speaks_modern(answer: Members) -> bool:
    found = parsed(answer.get("result"))
    return isinstance(found, dict) and MODERN in str(found.get("supportedVersions", MODERN))


async def _initialize(
    conversation: Conversation, capabilities: object, version: str, outgoing: Outgoing
) -> bool:
    """Makes the conversation a legacy one, unless the server refuses."""
    hello = {"protocolVersion": version, "capabilities": capabilities, "clientInfo": OURSELVES}
    greeting = members((await conversation.answer_to("initialize", hello, outgoing)).get("result"))
    if (version := parsed(greeting.get("protocolVersion"))) in (*LEGACY, OLDEST):
        conversation.version, conversation.greeting = version, greeting
        conversation.tell({"jsonrpc": "2.0", "method": "notifications/initialized"}, outgoing)
    return bool(conversation.version)


class _Translator:
    """Serves a caller of either era from a conversation of either era."""

    converses = False

    def __init__(self, idle_seconds: float, worker: int) -> None:
        self._conversations = Conversations(idle_seconds)
        self._to_modern, self._to_legacy = ToModern(), ToLegacy(worker)
        self._ended = LRUCache[str, bool](MAX_SESSIONS)

    def _read(self, outgoing: Outgoing) -> tuple[Members, Session]:
        """The message, and what is known of its caller."""
        message = members(outgoing.body or None)
        if outgoing.modern:
            meta = members(members(message.get("params")).get("_meta"))
            return message, Session(capabilities=translatable(parsed(meta.get(CAPABILITIES_KEY))))
        if outgoing.method == "initialize":
            return message, session_of(outgoing.headers.get(SESSION, "")) or Session.begun_by(
                parsed(message.get("params"))
            )
        session = session_of(outgoing.headers.get(SESSION, "")) or Session()
        if session.nonce in self._ended:
            raise Refusal("session.ended", "this session has ended; initialize again", status=404)
        if outgoing.method == END_SESSION and session.nonce:
            self._ended[session.nonce] = True
        return message, session

    async def _serve(
        self, message: Members, outgoing: Outgoing, session: Session, peer: Conversation | Ask
    ) -> Reply:
        """`peer` is a conversation, or a way to ask a modern server, which needs none."""
        version = peer.version if isinstance(peer, Conversation) else MODERN
        headers = {VERSION: version} | ({SESSION: session.id} if outgoing.method == "initialize" else {})
        if not isinstance(peer, Conversation):
            replies = self._to_modern.serve(message, outgoing, session, peer)
        elif version == MODERN and not outgoing.modern:
            replies = self._to_modern.serve(message, outgoing, session, partial(_ask_in, peer, outgoing))
        elif version != MODERN and outgoing.modern:
            replies = self._to_legacy.serve(message, outgoing, peer)
        elif outgoing.method == "initialize":
            replies = pieces.only(
                pieces.result(message["id"], peer.greeting | {"protocolVersion": session.version})
            )
        else:
            replies = peer.messages(
                peer.listen(outgoing) if outgoing.method == STREAM else peer.ask(message, outgoing)
            )
        return await reply_of(replies, headers, outgoing.modern)

    def _take(self, message: Members, outgoing: Outgoing, key: Hashable) -> Reply:
        """Takes what needs no reply, and starts no server for it. The relay itself acts on a cancellation."""
        self._to_modern.take(message, outgoing)
        conversation = self._conversations.current(key)
        own = outgoing.method in (END_SESSION, "notifications/initialized", "notifications/cancelled")
        if (
            conversation
            and conversation.private
            and conversation.version != MODERN
            and not (own or outgoing.modern)
        ):
            conversation.tell(message, outgoing)
        return Whole(200 if outgoing.method == END_SESSION else 202, {})

    def close(self) -> None:
        self._conversations.close()


def _ask_in(conversation: Conversation, outgoing: Outgoing, request: Members) -> Pieces:
    return conversation.messages(
        conversation.ask(request, structs.replace(outgoing, method=_method_of(request)))
    )


def _method_of(request: Members) -> str:
    return str(parsed(request["method"]))


def _needs_reply(message: Members, outgoing: Outgoing) -> bool:
    return outgoing.method == STREAM or ("id" in message and "method" in message)


class StdioTransport(_Translator):
    """A child speaks the era of the caller for whom it was started, if it can."""

    def __init__(self, route: str, program: Program, nursery: Nursery, worker: int) -> None:
        super().__init__(program.idle_seconds, worker)
        self._route, self._program, self._nursery = route, program, nursery
        self._bears_discovery = True

    async def send(self, outgoing: Outgoing) -> Reply:
        message, session = self._read(outgoing)
        key = "" if self._program.shared else (outgoing.hold.person, *outgoing.credential.env.values())
        if not self._program.roots:
            session = session._replace(
                capabilities={k: v for k, v in session.capabilities.items() if k != "roots"}
            )
            message = _without_roots(message)
        if self._program.shared and outgoing.method == "tasks/list":
            raise Refusal("handle.invalid", "a shared server would list other people's tasks")
        if not _needs_reply(message, outgoing):
            return self._take(message, outgoing, key)
        conversation = await self._conversations.get(key, partial(self._begin, outgoing), outgoing.credential)
        return await self._serve(message, outgoing, session, conversation)

    async def _begin(self, outgoing: Outgoing) -> Conversation:
        try:
            return await self._start(outgoing, outgoing.modern and self._bears_discovery)
        except UpstreamFault as fault:
            if not (outgoing.modern and self._bears_discovery and fault.rule == "upstream.unreachable"):
                raise
        # Some servers end at once if their first message is not `initialize`.
        conversation = await self._start(outgoing, modern_first=False)
        self._bears_discovery = conversation.version == MODERN
        return conversation

    async def _start(self, outgoing: Outgoing, modern_first: bool) -> Conversation:
        program = self._program
        conversation = Conversation(private=not program.shared, offers_roots=program.roots)
        conversation.pipe = child = Child(self._route, conversation, outgoing, self._nursery)
        await child.start(program, outgoing)
        own = structs.replace(
            outgoing,
            method="",
            hold=outgoing.hold.another(),
            seconds=START_SECONDS,
            idle_seconds=START_SECONDS,
        )
        try:
            if not await self._greet(conversation, own, modern_first):
                raise upstream_fault(
                    "invalid", "the upstream's program answers neither server/discover nor initialize"
                )
        except Refusal as refusal:
            conversation.end(refusal)
            raise
        finally:
            own.hold.close()
        return conversation

    async def _greet(self, conversation: Conversation, own: Outgoing, modern_first: bool) -> bool:
        # One child serves all of its person's clients, so it is offered whatever any of them might have.
        offered = {k: v for k, v in EVERY_CAPABILITY.items() if k != "roots" or self._program.roots}
        initialize = partial(
            _initialize, conversation, {} if self._program.shared else offered, LEGACY[0], own
        )
        if not modern_first and await initialize():
            return True
        discovery = asyncio.ensure_future(conversation.answer_to("server/discover", _DISCOVER, own))
        try:
            await asyncio.wait([discovery], timeout=DISCOVERY_SECONDS)
            refused = (
                discovery.done() and not discovery.exception() and not _speaks_modern(discovery.result())
            )
            if modern_first and (refused or not discovery.done()) and await initialize():
                return True
            conversation.version = MODERN if _speaks_modern(await discovery) else ""
        finally:
            discovery.cancel()
        return bool(conversation.version)


def _without_roots(message: Members) -> Members:
    params = members(message.get("params"))
    if any("roots" in members(response) for response in members(params.get("inputResponses")).values()):
        raise Refusal("arguments.roots", "this server is not offered the caller's roots", for_model=True)
    meta = members(params.get("_meta"))
    if (capabilities := members(meta.get(CAPABILITIES_KEY))).pop("roots", None) is None:
        return message
    return message | {"params": params | {"_meta": meta | {CAPABILITIES_KEY: capabilities}}}


class NegotiatingTransport(_Translator):
    """Over HTTP, bytes pass as they are until the server has turned the caller's era away."""

    def __init__(self, http: HttpTransport, worker: int) -> None:
        super().__init__(SESSION_IDLE_SECONDS, worker)
        self._http = http
        self._takes: dict[
            bool, tuple[bool, float]
        ] = {}  # whether it takes modern, or legacy, callers; until when
        self._modern_only = False

    def _known(self, modern: bool) -> bool | None:
        takes, until = self._takes.get(modern, (None, 0))
        return takes if takes is None or time.monotonic() < until else None

    def _remember(self, modern: bool, takes: bool) -> None:
        self._takes[modern] = takes, time.monotonic() + REMEMBER_SECONDS
        if modern:
            self.converses = not takes

    async def send(self, outgoing: Outgoing) -> Reply:
        modern, session = outgoing.modern, outgoing.headers.get(SESSION)
        takes = not session_of(session) if session else self._known(modern)
        if takes is False or (modern and not takes and b"customs-round:" in outgoing.body):
            try:
                return await self._translate(outgoing)
            except Rejected as rejection:
                self._takes.clear()
                return Whole(rejection.status, rejection.headers, rejection.body)
        reply: Reply = await self._http.send(outgoing)
        greets = outgoing.method == ("server/discover" if modern else "initialize")
        if takes or not (greets or (modern and reply.status in _TURNED_AWAY)):
            return reply
        reply, answer = await _peek(reply, outgoing)
        if reply.status < 300 or reply.status in _TURNED_AWAY:
            return await self._negotiate(
                outgoing, reply, answer if greets else await self._discover(outgoing)
            )
        return reply

    async def _negotiate(self, outgoing: Outgoing, reply: Reply, greeting: Members) -> Reply:
        """The server's own reply if it takes the caller's era, or neither; otherwise a translated one."""
        modern, version = outgoing.modern, get(parsed(greeting.get("result")), "protocolVersion")
        if _speaks_modern(greeting) if modern else "result" in greeting and version != OLDEST:
            self._remember(modern, True)
            return reply
        try:
            translated = await self._translate(outgoing)
        except Rejected:
            return reply
        self._remember(modern, False)
        return translated

    async def _discover(self, outgoing: Outgoing) -> Members:
        try:
            async with aclosing(
                self._ask(outgoing, pieces.request("server/discover", _DISCOVER, 0))
            ) as replies:
                return await anext((each async for each in replies if pieces.is_answer(each)), {})
        except Rejected:
            return {}

    async def _translate(self, outgoing: Outgoing) -> Reply:
        message, session = self._read(outgoing)
        key = (
            outgoing.hold.person,
            outgoing.who.get("agent"),
            orjson.dumps(session.capabilities),
            *outgoing.options.items(),
        )
        if not _needs_reply(message, outgoing):
            return self._take(message, outgoing, key)
        if not (self._modern_only and not outgoing.modern):
            try:
                return await self._converse(message, outgoing, session, key)
            except Rejected as rejection:
                began = self._conversations.current(key) is not None
                if (
                    outgoing.modern
                    or began
                    or rejection.status not in _TURNED_AWAY
                    or not _speaks_modern(await self._discover(outgoing))
                ):
                    raise
        self._modern_only = True
        try:
            return await self._serve(message, outgoing, session, partial(self._ask, outgoing))
        except Rejected as rejection:
            self._modern_only = (
                bool(pieces.taken_apart(rejection.body, outgoing.hold.limits))
                and outgoing.method != "initialize"
            )
            # To a legacy client, 404 means that its session has ended.
            if self._modern_only and rejection.status in _TURNED_AWAY:
                return Whole(200, {VERSION: MODERN}, rejection.body)
            raise

    async def _converse(self, message: Members, outgoing: Outgoing, session: Session, key: Hashable) -> Reply:
        get = partial(
            self._conversations.get, key, partial(self._begin, outgoing, session), outgoing.credential
        )
        conversation = await get()
        try:
            return await self._serve(message, outgoing, session, conversation)
        except Rejected as rejection:
            if not (conversation.ended and rejection.is_of_session):
                raise
        # The server had forgotten the session, and so did not run the request.
        return await self._serve(message, outgoing, session, await get())

    async def _begin(self, outgoing: Outgoing, session: Session) -> Conversation:
        own = structs.replace(outgoing, method="", hold=outgoing.hold.another())
        try:
            return await self._open(SessionPipe, own, session)
        except Rejected as rejection:
            if rejection.status not in _TURNED_AWAY:
                raise
            try:
                return await self._open(EventPipe, own, session)
            except Rejected:
                raise rejection from None
        finally:
            own.hold.close()

    async def _open(
        self, kind: type[SessionPipe | EventPipe], own: Outgoing, session: Session
    ) -> Conversation:
        conversation = Conversation(private=True, offers_roots=True)
        conversation.pipe = pipe = kind(self._http, conversation, own)
        try:
            if isinstance(pipe, EventPipe):
                await pipe.open()
            if not await _initialize(conversation, session.capabilities, session.version, own):
                raise Rejected(400, {}, b"it refused initialize")
        except (Refusal, Rejected) as failure:
            conversation.end(failure)
            raise (
                Rejected(400, {})
                if isinstance(failure, UpstreamFault)
                and failure.rule == "upstream.invalid"
                and kind is SessionPipe
                else failure
            ) from None
        if isinstance(pipe, SessionPipe):
            pipe.listen()
        return conversation

    async def _ask(self, outgoing: Outgoing, request: Members) -> Pieces:
        """Sends a request of 2026-07-28, with the headers that mirror it."""
        method, params = _method_of(request), members(request["params"])
        mirrored = {"Mcp-Method": method} | (
            {"Mcp-Name": parsed(params[TARGETS[method]])} if method in TARGETS else {}
        )
        if outgoing.declared and method == "tools/call":
            mirrored |= mirrors.build(outgoing.declared, parsed(params.get("arguments")))
        headers = {"Accept": BOTH, VERSION: MODERN} | {
            name: mirrors.encode(text) for name, text in mirrored.items()
        }
        reply = await self._http.send(
            structs.replace(outgoing, method=method, body=encode(request), headers=headers)
        )
        async with aclosing(pieces.pieces_of(reply, outgoing.hold.limits)) as replies:
            async for message in replies:
                yield message

    def close(self) -> None:
        super().close()
        self._http.close()


async def _peek(reply: Reply, outgoing: Outgoing) -> tuple[Reply, Members]:
    """Reads a reply up to its answer. Gives one with the same body, and the answer."""
    frame: Frame | None = None
    answers: list[Members] = []
    try:
        while not answers and (read := await reply.read()):
            frame, answers = (
                read,
                list(filter(pieces.is_answer, pieces.taken_apart(read.data, outgoing.hold.limits))),
            )
    finally:
        reply.close(bool(answers))
    return Whole(reply.status, reply.headers, frame.data if frame else b""), answers[0] if answers else {}
