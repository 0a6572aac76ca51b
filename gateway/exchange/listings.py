"""Cuts lists and discovery down to what the agent may use."""

from collections.abc import Mapping
from typing import Any

import orjson

from gateway.catalogue.definitions import Definition
from gateway.exchange.received import Received, listed
from gateway.exchange.values import Authorized
from gateway.protocol import jsontext, revisions
from gateway.protocol.jsontext import Edits, get
from gateway.protocol.messages import LISTS

# How long a client may keep a list, and so how long a change of policy may take to show in one.
MAX_TTL_MS = 60_000

PRIVATE: Edits = {("result", "cacheScope"): b'"private"'}

# For each tool's text as a server listed it, the definition that agents get. A withheld tool has none.
Served = Mapping[bytes, Definition]


def edits_for(call: Authorized, received: Received, served: Served) -> tuple[Edits, str]:
    """The edits that a result needs, and what they do, in words."""
    method, result = call.request.message.method, received.value["result"]
    if received.answers and method == "server/discover":
        return _versions(call, result), "listed only the revisions that are served"
    edits: Edits = {}
    shown = offered = 0
    for key in [LISTS.get(method, "")] if received.answers else LISTS.values():
        if key not in result:
            continue
        if key == "tools":
            texts = received.tools or []
            tools = (served[text] for text in dict.fromkeys(texts) if text in served)
            kept = [t.served for t in tools if call.agent.find("tool", t.name)]
        else:
            texts = listed(received.raw, result, key)
            kept = [text for text, item in zip(texts, result[key], strict=True) if _shows(call, key, item)]
        shown, offered = shown + len(kept), offered + len(texts)
        if kept != texts:
            edits["result", key] = jsontext.array(kept)
        if call.request.modern and key != "contents":
            edits |= {} if result.get("cacheScope") == "private" else PRIVATE
            if type(result.get("ttlMs")) is int and result["ttlMs"] > MAX_TTL_MS:
                edits["result", "ttlMs"] = b"%d" % MAX_TTL_MS
    return edits, f"showed {shown} of {offered}"


def _shows(call: Authorized, key: str, item: Any) -> bool:
    if key == "prompts":
        return bool(call.agent.find("prompt", get(item, "name")))
    if key == "resourceTemplates":
        return call.agent.lists_template(get(item, "uriTemplate"))
    uri, asked_for = get(item, "uri"), call.request.message.target
    return bool(call.agent.find("resource", uri) or (asked_for and uri == asked_for))


def _versions(call: Authorized, result: dict[str, Any]) -> Edits:
    offered, served = result.get("supportedVersions"), revisions.served(call.route.legacy)
    if not isinstance(offered, list) or all(version in served for version in offered):
        return {}
    return {("result", "supportedVersions"): orjson.dumps([v for v in offered if v in served])}
