"""Cuts lists and discovery down to what the agent may use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from gateway.call import Call
from gateway.handles import Edits
from gateway.lanes import by_size
from gateway.protocol import jsontext, revisions
from gateway.refusal import Refusal, UpstreamFault

# How long a client may keep a list, and so how long a change of policy may take to show in one.
MAX_TTL_MS = 60_000

LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "resources/read": "contents",
}
PRIVATE: Edits = {("result", "cacheScope"): b'"private"'}


async def edits_for(call: Call, raw: bytes, result: dict[str, Any], ours: bool) -> tuple[Edits, str]:
    """The edits, and what they do. A result that is not `ours` may answer anything, so its shape decides."""
    method = call.message.method
    if ours and method == "server/discover":
        return _versions(call, result), "listed only the revisions that are served"
    edits: Edits = {}
    shown = listed = 0
    for key in [LISTS.get(method, "")] if ours else LISTS.values():
        if key not in result:
            continue
        if not isinstance(result[key], list):
            raise UpstreamFault("invalid", f"the upstream's {key} is not a list")
        texts = await by_size(len(raw), _items, raw, key)
        if key == "tools":
            kept = await _tools(call, texts)
        else:
            allowed = _test_for(call, key)
            kept = [text for text, item in zip(texts, result[key], strict=True) if allowed(item)]
        shown, listed = shown + len(kept), listed + len(texts)
        if kept != texts:
            edits["result", key] = jsontext.array(kept)
        if call.modern and key != "contents":
            edits |= {} if result.get("cacheScope") == "private" else PRIVATE
            if type(result.get("ttlMs")) is int and result["ttlMs"] > MAX_TTL_MS:
                edits["result", "ttlMs"] = b"%d" % MAX_TTL_MS
    return edits, f"showed {shown} of {listed}"


def _items(raw: bytes, key: str) -> list[bytes]:
    spans = jsontext.locate(raw, [("result", key)])
    if len(spans) > 1:
        raise UpstreamFault("invalid", f"the upstream's reply holds {key} twice")
    return jsontext.items(raw[slice(*spans[0][1])])


async def _tools(call: Call, texts: list[bytes]) -> list[bytes]:
    pins, kept = call.route.pins, []
    tools = await pins.observe(call.scope, texts)
    call.route.catalogue(call.scope).learn(tools)
    for name, live in tools.items():
        if call.agent.lists_tool(name, call.token.principal):
            with suppress(Refusal):
                kept.append((pins.served(call.scope, name, live) or live).raw)
    return kept


def _test_for(call: Call, key: str) -> Callable[[Any], bool]:
    agent, get = call.agent, jsontext.get
    if key == "prompts":
        return lambda item: agent.may_prompt(get(item, "name"))
    if key == "resourceTemplates":
        return lambda item: agent.lists_template(get(item, "uriTemplate"))
    return lambda item: agent.may_read(get(item, "uri")) or get(item, "uri") == (call.message.target or 0)


def _versions(call: Call, result: dict[str, Any]) -> Edits:
    offered, served = result.get("supportedVersions"), revisions.served(call.route.settings.legacy)
    if not isinstance(offered, list) or all(version in served for version in offered):
        return {}
    return {("result", "supportedVersions"): orjson.dumps([v for v in offered if v in served])}
