"""The fourth decision: may what the caller sends go to the server, in the body and in its headers?"""

import re
from dataclasses import replace
from typing import Any

import orjson

from gateway.catalogue.definitions import KnownTool
from gateway.exchange.destination import stand_ins_for
from gateway.exchange.values import Authorized, Cleared, Request
from gateway.inspection.echoes import Echoes
from gateway.inspection.inspector import DeepScan, Inspection, blocked
from gateway.protocol import jsontext, messages, mirrors
from gateway.protocol.messages import BOTH, EVENT_STREAM, JSON, STREAM, TARGETS
from gateway.refusal import Refusal, bad_request, upstream_fault

_EVENT_ID = re.compile(r"[\x20-\x7e]{0,512}")


def clear(call: Authorized, tool: KnownTool, deep: DeepScan | None = None) -> Cleared:
    """Inspects the request, restores its stand-ins, and gives the body and headers for the server."""
    request, headers = call.request, _protocol_headers(call)
    stand_ins, restorer = stand_ins_for(call, tool.pinned)
    if not request.message.raw:
        return Cleared(call, b"", headers, None, None, stand_ins)
    message, token, clearance = request.message, call.caller.token, call.permit.arguments
    inspect, scrubbed = call.route.inspector.inspect, token.secret.scrub(message.raw)
    handles = call.caller.seals.handles
    inspection = inspect(
        scrubbed, message.value, "arguments", clearance, stand_ins, deep, restorer, handles=handles
    )
    passed = _passed(call)
    if undeclared := _undeclared(request, tool) | passed:
        beside = inspect(orjson.dumps(undeclared), {}, "arguments", clearance, stand_ins)
        inspection.include(beside)
        undeclared = orjson.loads(beside.wire)
    echoes = Echoes(restorer.opened.values()) if restorer.opened else None
    try:
        if scrubbed is not message.raw or token.text in " ".join(undeclared.values()):
            raise Refusal("arguments.secret", "the request holds the caller's own token", for_model=True)
        body, params = _forwarded(call, inspection)
    except Refusal as refusal:
        reason = echoes.mask(refusal.reason) if echoes else refusal.reason  # a schema's error quotes values
        raise replace(refusal, reason=reason, withheld=inspection) from None
    passed = {name: undeclared.pop(name) for name in passed if name in undeclared}
    if request.modern:
        headers |= _mirrored(request, params, tool, undeclared)
    return Cleared(
        call, body, headers, inspection, tool.pinned, stand_ins, echoes, passed, tool.live_headers or {}
    )


def _forwarded(call: Authorized, inspection: Inspection) -> tuple[bytes, Any]:
    """The body as the server gets it, and its parameters, once they satisfy the grant."""
    message, permit = call.request.message, call.permit
    if inspection.decision == "block":
        raise blocked(inspection, permit.arguments, "arguments")
    body = jsontext.replace(inspection.wire, call.opened.edits) if call.opened.edits else inspection.wire
    params = message.params if body is message.raw else orjson.loads(body).get("params", {})
    if message.method == "tools/call":
        permit.check_arguments(params.get("arguments"), call.caller.token.principal)
    return body, params


def _protocol_headers(call: Authorized) -> dict[str, str]:
    """Of the caller's own headers, only these few reach the server."""
    sent = call.request.headers
    headers = {"Accept": _accepted(sent.get("accept", BOTH)), **call.opened.session}
    if "traceparent" in sent and messages.trace_of(sent["traceparent"]):
        headers["traceparent"] = sent["traceparent"]
    if call.request.message.method == STREAM and (resumed := sent.get("last-event-id")) is not None:
        # The gateway releases no event id that holds a finding, so such a one would only carry data out.
        masked = call.route.inspector.excerpt(resumed, call.caller.token.secret)
        if masked != resumed or not _EVENT_ID.fullmatch(resumed):
            raise bad_request("header.malformed", "the Last-Event-ID header is not an event's id")
        headers["Last-Event-ID"] = resumed
    return headers


def _passed(call: Authorized) -> dict[str, str]:
    sent = call.request.headers
    passed = {name: sent[name.lower()] for name in call.route.settings.pass_headers if name.lower() in sent}
    if not all(text.isascii() and text.isprintable() for text in passed.values()):
        raise bad_request("header.malformed", "a header that is passed on must be printable ASCII")
    return passed


def _accepted(accept: str) -> str:
    accept = accept.lower()
    if (JSON in accept) == (EVENT_STREAM in accept) or "*/*" in accept:
        return BOTH
    return JSON if JSON in accept else EVENT_STREAM


def _parameter_headers(request: Request) -> dict[str, str]:
    """The `Mcp-Param-*` headers, decoded. Legacy servers do not check them, so a legacy request has none."""
    if not request.modern or mirrors.PARAM not in " ".join(request.headers):
        return {}
    headers = request.headers.items()
    return {name: mirrors.decode(name, text) for name, text in headers if name.startswith(mirrors.PARAM)}


def header_fault(request: Request, tool: KnownTool) -> Refusal | None:
    """Why a tool call's `Mcp-Param-*` headers do not mirror its arguments, or None.

    A client may know the pinned definition or the server's present one, and must satisfy either.
    """
    if not request.modern or request.message.method != "tools/call":
        return None
    known = tool.headers
    if not known and tool.fault and _parameter_headers(request):
        reason = f"the Mcp-Param headers cannot be checked: {tool.fault}"
        return upstream_fault("not_forwarded", reason, rule="upstream.catalogue")
    if not any(known):
        return None
    sent, arguments = _parameter_headers(request), request.message.params.get("arguments")
    for declared in known:
        if name := mirrors.first_unequal(declared, sent, arguments):
            return mirrors.mismatch(f"the {name} header does not match its argument", "header.parameter")
    missing = [mirrors.first_missing(declared, sent, arguments) for declared in known]
    if all(missing):
        return mirrors.mismatch(f"the {missing[0]} header is missing", "header.parameter")
    return None


def _undeclared(request: Request, tool: KnownTool) -> dict[str, str]:
    """Headers that mirror no argument. They are passed on, as the protocol demands, so they are inspected."""
    sent = _parameter_headers(request)
    for declared in tool.headers if sent and request.message.method == "tools/call" else ():
        sent = {name: text for name, text in sent.items() if name not in declared}
    return sent


def _mirrored(request: Request, params: Any, tool: KnownTool, undeclared: dict[str, str]) -> dict[str, str]:
    """Builds the mirrored headers from the body as forwarded, so that none keeps a value masked there."""
    method = request.message.method
    values = {"Mcp-Method": method}
    if method in TARGETS:
        values["Mcp-Name"] = params[TARGETS[method]]
    if tool.live_headers and method == "tools/call":
        values |= mirrors.build(tool.live_headers, params.get("arguments"))
    if undeclared:
        values |= {name: text for name, text in undeclared.items() if name in request.headers}
    return {name: mirrors.encode(text) for name, text in values.items()}
