"""Serves a caller of 2026-07-28 from a conversation with a legacy server."""

import asyncio
import os
from typing import Any, NamedTuple

from gateway.protocol.jsontext import Members, get, members, parsed
from gateway.protocol.messages import CAPABILITIES_KEY, LISTS, META
from gateway.protocol.revisions import MODERN
from gateway.refusal import INVALID_PARAMS, METHOD_NOT_FOUND
from gateway.upstream import pieces
from gateway.upstream.conversation import LIST_CHANGES, SUBSCRIPTION, Conversation, Inbox
from gateway.upstream.pieces import SILENCE, Pieces
from gateway.upstream.translation.sessions import MAY_NEED_INPUT, QUESTIONS, UNCACHED
from gateway.upstream.transport import Outgoing

# How long a server's request waits for the caller's next round.
ROUND_SECONDS = 900

_ROUND = "customs-round:"
_QUESTION = "question"
_LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
_NOT_FOUND, _URL_NEEDED = -32002, -32042  # codes that 2026-07-28 forbids


def worker_of(state: Any) -> int | None:
    """The worker that holds the call which a `requestState` continues, if the state is ours."""
    return int(state.split(":")[1]) if isinstance(state, str) and state.startswith(_ROUND) else None


class _Paused(NamedTuple):
    """A request that the server is still working on, between two rounds of its call."""

    conversation: Conversation
    inbox: Inbox
    about: tuple[str, Any]  # the method, and what it names
    question: Members
    expiry: asyncio.TimerHandle


class ToLegacy:
    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._paused: dict[str, _Paused] = {}

    def serve(self, message: Members, outgoing: Outgoing, conversation: Conversation) -> Pieces:
        if outgoing.method == "server/discover":
            return pieces.only(pieces.result(message["id"], _discovery(conversation.greeting)))
        if outgoing.method == "subscriptions/listen":
            return _subscription(message, outgoing, conversation)
        if outgoing.method.startswith("tasks/"):
            return pieces.only(pieces.error(message["id"], METHOD_NOT_FOUND, "tasks are not translated"))
        return self._round(message, outgoing, conversation)

    async def _round(self, message: Members, outgoing: Outgoing, conversation: Conversation) -> Pieces:
        params = members(message.get("params"))
        meta, responses = members(params.pop("_meta", None)), members(params.pop("inputResponses", None))
        about = (outgoing.method, parsed(params.get("name") or params.get("uri")))
        if (state := parsed(params.pop("requestState", None))) is None:
            kept = {key: value for key, value in meta.items() if not key.startswith(META)}
            params |= {"_meta": kept} if kept else {}
            inbox = conversation.ask(message | {"params": params}, outgoing)
        elif not (paused := self._paused.get(str(state))) or paused.about != about:
            reason = "this round is over; call again without requestState"
            yield pieces.error(message["id"], INVALID_PARAMS, reason)
            return
        else:
            conversation, inbox = paused.conversation, self._paused.pop(state).inbox
            paused.expiry.cancel()
            inbox.address(outgoing, message, meta.get("progressToken"))
            if _QUESTION in responses:
                conversation.tell(pieces.result(paused.question["id"], responses[_QUESTION]), outgoing)
            else:
                inbox.put(paused.question)
        is_paused = False
        try:
            while not pieces.is_answer(sent := await inbox.get()):
                if "id" not in sent:
                    yield sent if _is_wanted(sent, meta) else SILENCE
                elif outgoing.method in MAY_NEED_INPUT and _can_answer(sent, meta):
                    is_paused = True
                    yield pieces.result(message["id"], self._pause(conversation, inbox, about, sent))
                    return
                else:
                    conversation.tell(
                        pieces.error(sent["id"], METHOD_NOT_FOUND, "the client cannot answer this"), outgoing
                    )
            yield _modern_answer(sent, outgoing.method, meta)
        finally:
            if not is_paused:
                conversation.finish(inbox)

    def _pause(
        self, conversation: Conversation, inbox: Inbox, about: tuple[str, Any], question: Members
    ) -> Members:
        state = f"{_ROUND}{self._worker}:{os.urandom(12).hex()}"
        expiry = asyncio.get_running_loop().call_later(ROUND_SECONDS, self._abandon, state)
        self._paused[state] = _Paused(conversation, inbox, about, question, expiry)
        asked = {"method": question["method"], "params": members(question.get("params"))}
        return {"resultType": "input_required", "inputRequests": {_QUESTION: asked}, "requestState": state}

    def _abandon(self, state: str) -> None:
        paused = self._paused.pop(state)
        refusal = pieces.error(paused.question["id"], INVALID_PARAMS, "the client did not answer")
        paused.conversation.tell(refusal, paused.inbox.outgoing)
        paused.conversation.finish(paused.inbox)


def _can_answer(question: Members, meta: Members) -> bool:
    capability = QUESTIONS.get(str(parsed(question["method"])), "")
    return get(parsed(meta.get(CAPABILITIES_KEY)), capability) is not None


def _is_wanted(notification: Members, meta: Members) -> bool:
    """A modern caller gets progress, and only the log messages that it asked for."""
    if (method := parsed(notification.get("method"))) != "notifications/message":
        return bool(method == "notifications/progress")
    least = parsed(meta.get(META + "logLevel"))
    level = parsed(members(notification.get("params")).get("level"))
    return least in _LOG_LEVELS and level in _LOG_LEVELS[_LOG_LEVELS.index(least) :]


def _modern_answer(answer: Members, method: str, meta: Members) -> Members:
    if "result" in answer:
        hints = UNCACHED if method in LISTS else {}
        return answer | {"result": {"resultType": "complete", **hints, **members(answer["result"])}}
    failure = members(answer["error"])
    code, links = parsed(failure.get("code")), get(parsed(failure.get("data")), "elicitations")
    opens_urls = get(parsed(meta.get(CAPABILITIES_KEY)), "elicitation", "url") is not None
    if code == _URL_NEEDED and isinstance(links, list) and opens_urls:
        asked = {
            f"link-{n}": {"method": "elicitation/create", "params": link} for n, link in enumerate(links)
        }
        return pieces.result(answer["id"], {"resultType": "input_required", "inputRequests": asked})
    is_forbidden = code in (_NOT_FOUND, _URL_NEEDED)
    return answer | {"error": failure | {"code": INVALID_PARAMS}} if is_forbidden else answer


def _discovery(greeting: Members) -> Members:
    offered = {name: each for name, each in members(greeting.get("capabilities")).items() if name != "tasks"}
    found = {"resultType": "complete", "supportedVersions": [MODERN], "capabilities": offered, **UNCACHED}
    found |= {"_meta": {META + "serverInfo": greeting["serverInfo"]}} if "serverInfo" in greeting else {}
    return found | {key: greeting[key] for key in greeting.keys() & {"instructions"}}


async def _subscription(message: Members, outgoing: Outgoing, conversation: Conversation) -> Pieces:
    wanted = parsed(members(message["params"]).get("notifications"))
    offered = parsed(conversation.greeting.get("capabilities"))
    granted: Members = {
        kind: True
        for method, kind in LIST_CHANGES.items()
        if get(wanted, kind) and get(offered, method.split("/")[1], "listChanged")
    }
    uris = get(wanted, "resourceSubscriptions") if get(offered, "resources", "subscribe") else None
    inbox, tag = conversation.listen(outgoing), {"_meta": {SUBSCRIPTION: message["id"]}}
    try:
        for uri in uris if isinstance(uris, list) else ():
            if "result" in await conversation.answer_to("resources/subscribe", {"uri": uri}, outgoing):
                granted.setdefault("resourceSubscriptions", []).append(uri)
        yield pieces.request("notifications/subscriptions/acknowledged", {"notifications": granted, **tag})
        while True:
            news = await inbox.get()
            method, params = str(parsed(news.get("method"))), members(news.get("params"))
            watched = tuple(granted.get("resourceSubscriptions", ()))
            is_watched = "uri" in params and str(parsed(params["uri"])).startswith(watched)
            yield (
                news | {"params": params | tag}
                if is_watched or LIST_CHANGES.get(method) in granted
                else SILENCE
            )
    finally:
        conversation.finish(inbox)
