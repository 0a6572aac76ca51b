"""Reaches a server over HTTP. It tries the caller's own revision, and translates only if it must."""

import time
from collections.abc import Hashable
from contextlib import aclosing
from functools import partial

import orjson
from msgspec import structs

from gateway.protocol import mirrors
from gateway.protocol.jsontext import Members, encode, get, members, parsed
from gateway.protocol.messages import BOTH, TARGETS
from gateway.protocol.revisions import MODERN, OLDEST
from gateway.refusal import Refusal, UpstreamFault
from gateway.upstream import pieces
from gateway.upstream.conversation import Conversation
from gateway.upstream.http import HttpTransport
from gateway.upstream.http_pipes import EventPipe, SessionPipe
from gateway.upstream.pieces import Pieces, Rejected, Whole
from gateway.upstream.translation.sessions import OUR_META, Session, session_of
from gateway.upstream.translation.translator import Translator, initialize, needs_reply, speaks_modern
from gateway.upstream.transport import SESSION, VERSION, Outgoing, Reply

REMEMBER_SECONDS = 600  # what a server speaks
SESSION_IDLE_SECONDS = 600

# The statuses with which a server turns away a revision, or a transport, that it does not have.
_TURNED_AWAY = (400, 404, 405, 406, 415, 422)


class NegotiatingTransport(Translator):
    """Over HTTP, bytes pass as they are until the server has turned the caller's era away."""

    def __init__(self, http: HttpTransport, worker: int) -> None:
        super().__init__(SESSION_IDLE_SECONDS, worker)
        self._http = http
        self._takes: dict[bool, tuple[bool, float]] = {}  # whether it takes each era's callers; until when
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
        if reply.status >= 300 and reply.status not in _TURNED_AWAY:
            return reply
        return await self._negotiate(outgoing, reply, answer if greets else await self._discover(outgoing))

    async def _negotiate(self, outgoing: Outgoing, reply: Reply, greeting: Members) -> Reply:
        """The server's own reply if it takes the caller's era, or neither; otherwise a translated one."""
        modern, version = outgoing.modern, get(parsed(greeting.get("result")), "protocolVersion")
        if speaks_modern(greeting) if modern else "result" in greeting and version != OLDEST:
            self._remember(modern, True)
            return reply
        try:
            translated = await self._translate(outgoing)
        except Rejected:
            return reply
        self._remember(modern, False)
        return translated

    async def _discover(self, outgoing: Outgoing) -> Members:
        discovery = pieces.request("server/discover", {"_meta": OUR_META}, 0)
        try:
            async with aclosing(self._ask(outgoing, discovery)) as replies:
                return await anext((each async for each in replies if pieces.is_answer(each)), {})
        except Rejected:
            return {}

    async def _translate(self, outgoing: Outgoing) -> Reply:
        message, session = self._read(outgoing)
        caller = (outgoing.hold.person, outgoing.who.get("agent"), orjson.dumps(session.capabilities))
        key = (*caller, *outgoing.options.items())
        if not needs_reply(message, outgoing):
            return self._take(message, outgoing, key)
        if not (self._modern_only and not outgoing.modern):
            try:
                return await self._converse(message, outgoing, session, key)
            except Rejected as rejection:
                is_turned_away = rejection.status in _TURNED_AWAY and not self._conversations.current(key)
                if outgoing.modern or not (is_turned_away and speaks_modern(await self._discover(outgoing))):
                    raise
        self._modern_only = True
        try:
            return await self._serve(message, outgoing, session, partial(self._ask, outgoing))
        except Rejected as rejection:
            is_json_rpc = bool(pieces.taken_apart(rejection.body, outgoing.hold.limits))
            self._modern_only = is_json_rpc and outgoing.method != "initialize"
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
            if not await initialize(conversation, session.capabilities, session.version, own):
                raise Rejected(400, {}, b"it refused initialize")
        except (Refusal, Rejected) as failure:
            conversation.end(failure)
            is_garbled = isinstance(failure, UpstreamFault) and failure.rule == "upstream.invalid"
            raise (Rejected(400, {}) if is_garbled and kind is SessionPipe else failure) from None
        if isinstance(pipe, SessionPipe):
            pipe.listen()
        return conversation

    async def _ask(self, outgoing: Outgoing, request: Members) -> Pieces:
        """Sends a request of 2026-07-28, with the headers that mirror it."""
        method, params = str(parsed(request["method"])), members(request["params"])
        mirrored = {"Mcp-Method": method}
        if method in TARGETS:
            mirrored["Mcp-Name"] = parsed(params[TARGETS[method]])
        if outgoing.declared and method == "tools/call":
            mirrored |= mirrors.build(outgoing.declared, parsed(params.get("arguments")))
        headers = {name: mirrors.encode(text) for name, text in mirrored.items()}
        headers |= {"Accept": BOTH, VERSION: MODERN}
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
    body, answers = b"", list[Members]()
    try:
        while not answers and (frame := await reply.read()):
            body = frame.data
            answers = list(filter(pieces.is_answer, pieces.taken_apart(body, outgoing.hold.limits)))
    finally:
        reply.close(bool(answers))
    return Whole(reply.status, reply.headers, body), answers[0] if answers else {}
