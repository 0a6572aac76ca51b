"""Serves a legacy caller from a server of 2026-07-28."""

import asyncio
import os
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from cachetools import LRUCache

from gateway.protocol.jsontext import Members, get, members, parsed
from gateway.protocol.messages import CAPABILITIES_KEY, META, RESPONSE, STREAM
from gateway.refusal import DENIED, METHOD_NOT_FOUND, too_slow
from gateway.upstream import pieces
from gateway.upstream.conversation import LIST_CHANGES, NEWS
from gateway.upstream.pieces import SILENCE, Pieces
from gateway.upstream.translation.sessions import OUR_META, OURSELVES, QUESTIONS, Session
from gateway.upstream.transport import QUIET_SECONDS, Outgoing

MAX_ROUNDS = 100
ROUND_PAUSE_SECONDS = 0.25  # after a round that asks for nothing
MAX_SESSIONS = 10_000  # whose log level and subscriptions are remembered
MAX_SUBSCRIPTIONS = 1000

_MODERN_ONLY = ("resultType", "ttlMs", "cacheScope")

# Sends one request of 2026-07-28, and gives the messages of its reply.
Ask = Callable[[Members], Pieces]


class _Wishes:
    """What a session has asked for that a modern request has to repeat."""

    def __init__(self) -> None:
        self.log_level: Any = "debug"
        self.resources: set[str] = set()
        self.changed = asyncio.Event()


class ToModern:
    def __init__(self) -> None:
        self._wishes: LRUCache[tuple[str, str], _Wishes] = LRUCache(MAX_SESSIONS)
        self._questions: dict[tuple[str, str], asyncio.Future[Members]] = {}  # by person and id

    def take(self, message: Members, outgoing: Outgoing) -> None:
        """Takes a caller's answer. Its notifications have no counterpart."""
        waiting = self._questions.get((outgoing.hold.person, str(parsed(message.get("id")))))
        if outgoing.method == RESPONSE and waiting and not waiting.done():
            waiting.set_result(message)

    def serve(self, message: Members, outgoing: Outgoing, session: Session, ask: Ask) -> Pieces:
        wishes = self._wishes.setdefault((outgoing.hold.person, session.nonce), _Wishes())
        method, params = outgoing.method, members(message.get("params"))
        meta = OUR_META | {CAPABILITIES_KEY: session.capabilities, META + "logLevel": wishes.log_level}
        if method == STREAM:
            return _news(wishes, meta, ask)
        if method == "initialize":
            return _greeting(message["id"], session, meta, ask)
        if method == "logging/setLevel":
            wishes.log_level = str(parsed(params.get("level")))[:20]
        elif method == "resources/subscribe" and len(wishes.resources) >= MAX_SUBSCRIPTIONS:
            return pieces.only(
                pieces.error(message["id"], DENIED, f"at most {MAX_SUBSCRIPTIONS} subscriptions")
            )
        elif method in ("resources/subscribe", "resources/unsubscribe"):
            change = wishes.resources.add if method == "resources/subscribe" else wishes.resources.discard
            change(parsed(params["uri"]))
            wishes.changed.set()
        elif method.startswith("tasks/"):
            return pieces.only(pieces.error(message["id"], METHOD_NOT_FOUND, "tasks are not translated"))
        elif method != "ping":
            params.pop("task", None)
            params["_meta"] = members(params.get("_meta")) | meta
            return self._rounds(message, params, outgoing, session, ask)
        return pieces.only(pieces.result(message["id"], {}))

    async def _rounds(
        self, message: Members, params: Members, outgoing: Outgoing, session: Session, ask: Ask
    ) -> Pieces:
        """Repeats the call for as long as the server wants input, which the caller gets as requests."""
        further: Members = {}
        for _ in range(MAX_ROUNDS):
            answer: Members = {}
            async with aclosing(ask(message | {"params": params | further})) as replies:
                async for answer in replies:
                    if not pieces.is_answer(answer):
                        yield answer
            result = members(answer.get("result"))
            if not pieces.is_answer(answer):
                return
            if parsed(result.get("resultType")) != "input_required":
                older = {key: value for key, value in result.items() if key not in _MODERN_ONLY}
                yield answer | {"result": older} if "result" in answer else answer
                return
            further, responses = {key: result[key] for key in result.keys() & {"requestState"}}, {}
            for key, question in members(result.get("inputRequests")).items():
                response: Members = {}
                async with aclosing(self._ask_caller(members(question), outgoing, session)) as asking:
                    async for response in asking:
                        if not pieces.is_answer(response):
                            yield response
                if "result" not in response:
                    yield response | {"id": message["id"]}
                    return
                responses[key] = response["result"]
            further |= {"inputResponses": responses} if responses else {}
            await asyncio.sleep(0 if responses else ROUND_PAUSE_SECONDS)
        yield pieces.error(message["id"], DENIED, f"the server still wants input after {MAX_ROUNDS} rounds")

    async def _ask_caller(self, question: Members, outgoing: Outgoing, session: Session) -> Pieces:
        """Gives the request for the caller, and then the caller's answer."""
        method, params = str(parsed(question.get("method"))), members(question.get("params"))
        question_id = os.urandom(8).hex()
        if QUESTIONS.get(method) not in session.capabilities:
            reason = "the server needs input that this client cannot give"
            yield pieces.error(question_id, METHOD_NOT_FOUND, reason)
            return
        if parsed(params.get("mode")) == "url":
            params.setdefault("elicitationId", question_id)
        waiting = self._questions[outgoing.hold.person, question_id] = asyncio.Future[Members]()
        try:
            yield pieces.request(method, params, question_id)
            for _ in range(1 + int(outgoing.seconds / QUIET_SECONDS)):
                await asyncio.wait([waiting], timeout=QUIET_SECONDS)
                yield waiting.result() if waiting.done() else SILENCE
                if waiting.done():
                    return
            raise too_slow("total")
        finally:
            del self._questions[outgoing.hold.person, question_id]


async def _greeting(request_id: Any, session: Session, meta: Members, ask: Ask) -> Pieces:
    answer: Members = {}
    async for answer in ask(pieces.request("server/discover", {"_meta": meta}, request_id)):  # noqa: B007
        pass
    if isinstance(found := parsed(answer.get("result")), dict):
        offered = {
            name: it for name, it in members(found.get("capabilities")).items() if name != "extensions"
        }
        greeting = {key: found[key] for key in found.keys() & {"instructions"}}
        greeting["serverInfo"] = get(found, "_meta", META + "serverInfo") or OURSELVES
        answer = pieces.result(
            request_id, {"protocolVersion": session.version, "capabilities": offered, **greeting}
        )
    yield answer


async def _news(wishes: _Wishes, meta: Members, ask: Ask) -> Pieces:
    """A subscription, made anew whenever the session's resources change."""
    yield SILENCE
    while True:
        wishes.changed.clear()
        wanted: Members = dict.fromkeys(LIST_CHANGES.values(), True)
        wanted |= {"resourceSubscriptions": sorted(wishes.resources)} if wishes.resources else {}
        stream = ask(pieces.request("subscriptions/listen", {"notifications": wanted, "_meta": meta}, "news"))
        changed, coming, ended = asyncio.ensure_future(wishes.changed.wait()), None, False
        try:
            while not changed.done():
                coming = coming or (None if ended else asyncio.ensure_future(anext(stream, None)))
                either = filter(None, (changed, coming))
                await asyncio.wait(either, timeout=QUIET_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                message = SILENCE
                if coming and coming.done():
                    # A server with no subscriptions leaves the stream silent; one that drops them ends it.
                    is_rejected = isinstance(coming.exception(), pieces.Rejected)
                    if is_rejected or "error" in (message := coming.result() or {}):
                        ended, message = True, SILENCE
                    elif coming.result() is None or pieces.is_answer(message):
                        return
                    coming = None
                yield message if str(parsed(message.get("method"))) in NEWS else SILENCE
        finally:
            changed.cancel()
            if coming:
                coming.cancel()
                await asyncio.wait([coming])
            await stream.aclose()
