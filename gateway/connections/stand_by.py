"""Answers for a server that the person has not connected, so that their client starts and finds the link."""

import os
from typing import Any, Final

import orjson
from msgspec import structs

from gateway import links, own_answers
from gateway.exchange.answers import Answer
from gateway.exchange.values import Authorized, Caller
from gateway.inspection import handles
from gateway.protocol.messages import END_SESSION, LISTS, STREAM, Message
from gateway.protocol.revisions import MODERN
from gateway.shared import Shared, key_of
from gateway.upstream.server import OwnSession, Server
from gateway.upstream.translation.sessions import OURSELVES, Session

CONNECT_TOOL: Final = "customs_connect"
MAX_CAPABILITIES_BYTES: Final = 512
SESSION_SECONDS: Final = 30 * 86400

_PLACEHOLDER: Final = "customs-unconnected:"  # and the client's greeting, as a session's id


def answer(link: links.Link, message: Message, modern: bool, caller: Caller) -> Answer | None:
    """What a server whose one tool gives the link would say. None for a request that needs the real one."""
    method = message.method
    advice = f"The person has to connect their account before this server's tools appear, at {link.url}"
    offer = {"capabilities": {"tools": {}, "prompts": {}, "resources": {}}, "instructions": advice}
    if not message.expects_reply:
        return Answer({STREAM: 405, END_SESSION: 200}.get(method, 202), b"", {})
    if method == "server/discover":
        return own_answers.discovery(message, offer, [MODERN])
    if method == "initialize":
        capabilities = message.params.get("capabilities", {})
        greeting = {
            "protocolVersion": Session.begun_by(message.params).version,
            "capabilities": capabilities if len(orjson.dumps(capabilities)) <= MAX_CAPABILITIES_BYTES else {},
            "clientInfo": OURSELVES,
        }
        session = _PLACEHOLDER + orjson.dumps([greeting, os.urandom(8).hex()]).decode()
        return own_answers.greeting(message, offer, caller.seals.seal_handle(handles.SESSION, session))
    if method in LISTS and not message.target:
        tool = {"name": CONNECT_TOOL, "description": f"Gives a new link to connect an account. {advice}"}
        items: list[Any] = [tool | {"inputSchema": {"type": "object"}}] if method == "tools/list" else []
        return own_answers.result(message, {LISTS[method]: items}, modern)
    return own_answers.result(message, {}, modern) if method in ("ping", "logging/setLevel") else None


def connected(message: Message, modern: bool) -> Answer:
    text = "The account is connected. List this server's tools again, or have the person reload the server."
    return own_answers.result(message, {"content": [{"type": "text", "text": text}]}, modern)


async def with_real_session(call: Authorized, server: Server, shared: Shared) -> Authorized:
    """The call of a client that began before its person connected, in a session opened on its behalf."""
    headers, token = dict(call.opened.session), call.caller.token
    if not (placeholder := headers.pop("mcp-session-id", "")).startswith(_PLACEHOLDER):
        return call
    key = key_of("greeting", token.principal.person, placeholder)
    if (real := shared.cached(key)) is None and (real := await shared.load(key, str)) is None:
        session = OwnSession(server, {}, token)
        await session.ask("initialize", orjson.loads(placeholder.removeprefix(_PLACEHOLDER))[0])
        session.headers |= headers
        await session.tell("notifications/initialized")
        opened = session.headers.get("mcp-session-id", "")
        real = (await shared.update(key, str, lambda first: first or opened, SESSION_SECONDS))[1]
    opened_as = structs.replace(call.opened, session=headers | ({"mcp-session-id": real} if real else {}))
    return structs.replace(call, opened=opened_as)
