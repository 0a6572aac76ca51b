"""What both transports share: serving a caller of either era from a conversation of either era."""

from collections.abc import Hashable
from functools import partial

from cachetools import LRUCache
from msgspec import structs

from gateway.protocol.jsontext import Members, members, parsed
from gateway.protocol.messages import CAPABILITIES_KEY, END_SESSION, STREAM
from gateway.protocol.revisions import LEGACY, MODERN, OLDEST
from gateway.refusal import Refusal
from gateway.upstream import pieces
from gateway.upstream.conversation import Conversation
from gateway.upstream.conversations import Conversations
from gateway.upstream.pieces import Pieces, Whole, reply_of
from gateway.upstream.translation.sessions import OURSELVES, Session, session_of, translatable
from gateway.upstream.translation.to_legacy import ToLegacy
from gateway.upstream.translation.to_modern import MAX_SESSIONS, Ask, ToModern
from gateway.upstream.transport import SESSION, VERSION, Outgoing, Reply


def speaks_modern(answer: Members) -> bool:
    found = parsed(answer.get("result"))
    return isinstance(found, dict) and MODERN in str(found.get("supportedVersions", MODERN))


async def initialize(
    conversation: Conversation, capabilities: object, version: str, outgoing: Outgoing
) -> bool:
    """Makes the conversation a legacy one, unless the server refuses."""
    hello = {"protocolVersion": version, "capabilities": capabilities, "clientInfo": OURSELVES}
    greeting = members((await conversation.answer_to("initialize", hello, outgoing)).get("result"))
    if (version := parsed(greeting.get("protocolVersion"))) in (*LEGACY, OLDEST):
        conversation.version, conversation.greeting = version, greeting
        conversation.tell({"jsonrpc": "2.0", "method": "notifications/initialized"}, outgoing)
    return bool(conversation.version)


class Translator:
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
        session = session_of(outgoing.headers.get(SESSION, ""))
        if outgoing.method == "initialize":
            return message, session or Session.begun_by(parsed(message.get("params")))
        session = session or Session()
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
            greeting = peer.greeting | {"protocolVersion": session.version}
            replies = pieces.only(pieces.result(message["id"], greeting))
        else:
            inbox = peer.listen(outgoing) if outgoing.method == STREAM else peer.ask(message, outgoing)
            replies = peer.messages(inbox)
        return await reply_of(replies, headers, outgoing.modern)

    def _take(self, message: Members, outgoing: Outgoing, key: Hashable) -> Reply:
        """Takes what needs no reply, and starts no server for it. The relay itself acts on a cancellation."""
        self._to_modern.take(message, outgoing)
        conversation = self._conversations.current(key)
        own = outgoing.method in (END_SESSION, "notifications/initialized", "notifications/cancelled")
        is_theirs = not (own or outgoing.modern)
        if is_theirs and conversation and conversation.private and conversation.version != MODERN:
            conversation.tell(message, outgoing)
        return Whole(200 if outgoing.method == END_SESSION else 202, {})

    def close(self) -> None:
        self._conversations.close()


def _ask_in(conversation: Conversation, outgoing: Outgoing, request: Members) -> Pieces:
    asking = structs.replace(outgoing, method=parsed(request["method"]))
    return conversation.messages(conversation.ask(request, asking))


def needs_reply(message: Members, outgoing: Outgoing) -> bool:
    return outgoing.method == STREAM or ("id" in message and "method" in message)
