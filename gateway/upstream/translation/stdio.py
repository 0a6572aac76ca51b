"""Reaches a program that the gateway starts: one child for each person, or one for all."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import structs

from gateway.protocol.jsontext import Members, members
from gateway.protocol.messages import CAPABILITIES_KEY
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.refusal import Refusal, UpstreamFault, upstream_fault
from gateway.upstream.children import Child, Nursery
from gateway.upstream.conversation import Conversation
from gateway.upstream.translation.sessions import (
    EVERY_CAPABILITY,
    OUR_META,
)
from gateway.upstream.translation.translator import Translator, initialize, needs_reply, speaks_modern
from gateway.upstream.transport import Outgoing, Reply
from schemas.config.routes import Program

START_SECONDS = 120  # for a program, which may have to download itself first
# How long a program may ignore `server/discover` before it is sent `initialize` too.
DISCOVERY_SECONDS = 3


class StdioTransport(Translator):
    """A child speaks the era of the caller for whom it was started, if it can."""

    def __init__(self, route: str, program: Program, nursery: Nursery, worker: int) -> None:
        super().__init__(program.idle_seconds, worker)
        self._route, self._program, self._nursery = route, program, nursery
        self._bears_discovery = True

    async def send(self, outgoing: Outgoing) -> Reply:
        message, session = self._read(outgoing)
        key = "" if self._program.shared else (outgoing.hold.person, *outgoing.credential.env.values())
        if not self._program.roots:
            session = session._replace(capabilities=_rootless(session.capabilities))
            message = _without_roots(message)
        if self._program.shared and outgoing.method == "tasks/list":
            raise Refusal("handle.invalid", "a shared server would list other people's tasks")
        if not needs_reply(message, outgoing):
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
        own = structs.replace(outgoing, method="", seconds=START_SECONDS, idle_seconds=START_SECONDS)
        own = structs.replace(own, hold=outgoing.hold.another())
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
        offered = EVERY_CAPABILITY if self._program.roots else _rootless(EVERY_CAPABILITY)
        begin = partial(initialize, conversation, {} if self._program.shared else offered, LEGACY[0], own)
        if not modern_first and await begin():
            return True
        discovery = asyncio.ensure_future(conversation.answer_to("server/discover", {"_meta": OUR_META}, own))
        try:
            await asyncio.wait([discovery], timeout=DISCOVERY_SECONDS)
            is_answered = discovery.done() and not discovery.exception()
            is_refused = is_answered and not speaks_modern(discovery.result())
            if modern_first and (is_refused or not discovery.done()) and await begin():
                return True
            conversation.version = MODERN if speaks_modern(await discovery) else ""
        finally:
            discovery.cancel()
        return bool(conversation.version)


def _rootless(capabilities: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in capabilities.items() if name != "roots"}


def _without_roots(message: Members) -> Members:
    params = members(message.get("params"))
    if any("roots" in members(response) for response in members(params.get("inputResponses")).values()):
        raise Refusal("arguments.roots", "this server is not offered the caller's roots", for_model=True)
    meta = members(params.get("_meta"))
    if (capabilities := members(meta.get(CAPABILITIES_KEY))).pop("roots", None) is None:
        return message
    return message | {"params": params | {"_meta": meta | {CAPABILITIES_KEY: capabilities}}}
