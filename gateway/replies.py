"""The fifth decision: everything that happens to a server's message before it is recorded and released."""

from dataclasses import dataclass
from typing import Any

from gateway import handles, listings, verdicts
from gateway.call import Call
from gateway.inspection import Inspection
from gateway.lanes import INLINE_BYTES, by_size, deeply
from gateway.policy import Clearance
from gateway.protocol import jsontext
from gateway.protocol.jsontext import get
from gateway.refusal import HEADER_MISMATCH, UPSTREAM_FAILED, Refusal, UpstreamFault
from schemas.events import Findings, Outcome

_CREDENTIAL = Findings(
    cls="secret", rule="secret.upstream_credential", action="redact", count=1, fingerprints=[]
)
_SCRUBBED = Inspection(b"", b"", b"", "redact", "secret", ["secret"], [_CREDENTIAL])


@dataclass(slots=True)
class Reply:
    """One of the server's messages. If it has a refusal, none of it may be released."""

    inspection: Inspection
    clearance: Clearance
    outcome: Outcome | None  # set if it answers the call
    refusal: Refusal | None = None
    has_content: bool = True
    is_error: bool = False  # in a response's body, that answers the call whatever its id


def not_json_rpc() -> UpstreamFault:
    return UpstreamFault("invalid", "the upstream's reply is not a JSON-RPC message")


async def examine(call: Call, raw: bytes) -> list[Reply]:
    """Usually one. Servers of 2025-03-26 may send a batch."""
    try:
        parse = jsontext.parse_tolerantly if len(raw) <= INLINE_BYTES else jsontext.parse_outline
        value = await by_size(len(raw), parse, raw)
        if not (isinstance(value, list) and value):
            return [await _examine(call, raw, value)]
        return [await _examine(call, *pair) for pair in zip(jsontext.items(raw), value, strict=True)]
    except (ValueError, TypeError, RecursionError):
        raise not_json_rpc() from None


async def _examine(call: Call, sent: bytes, message: Any) -> Reply:
    if not isinstance(message, dict) or not (
        "result" in message or "error" in message or "method" in message
    ):
        raise not_json_rpc()
    raw = call.credential.scrub(sent)
    method, result, asked = message.get("method"), message.get("result"), call.message
    # Some servers turn a number into a string, and an error about an unreadable request has no id.
    ours = method is None and asked.expects_reply and str(message.get("id", None)) in (str(asked.id), "None")
    edits, change = (
        handles.seal_protocol(message, call.seals, call.tasks, call.tool if call.modern else ""),
        "",
    )
    if isinstance(result, dict) and (asked.method != "tools/call" or not ours):
        listed, change = await listings.edits_for(call, raw, result, ours)
        edits, change = edits | listed, change if listed else ""
    if method == "notifications/tools/list_changed" or (
        "error" in message and get(message, "error", "code") == HEADER_MISMATCH
    ):
        call.route.catalogue(call.scope).invalidate()

    clearance = _clearance(call, message, ours)
    work = (_inspect, call, raw, message, edits, clearance, ours)
    reply = await (deeply(*work) if call.route.deep else by_size(len(raw), *work))
    inspection = reply.inspection
    if raw is not sent:
        inspection.include(_SCRUBBED)
    if inspection.original is not raw:
        inspection.strengthen("modify", change or "sealed a state handle to the person")
    if inspection.decision == "block":
        reply.refusal = verdicts.blocked(inspection, clearance, "results")
    elif method == "notifications/resources/updated" and not call.agent.may_read(
        get(message, "params", "uri")
    ):
        reply.refusal = Refusal("resource.denied", "withheld news of a resource that the agent may not read")
    elif method == "notifications/progress":
        reply.has_content = bool(inspection.classes) or not _is_bare_progress(message.get("params"))
    elif inspection.classes and get(result, "cacheScope") == "public":
        # What this agent may see of it is not what everyone may.
        inspection.wire = jsontext.replace(inspection.wire, listings.PRIVATE)
        inspection.strengthen("modify", "marked the result private")
    return reply


def _inspect(
    call: Call, raw: bytes, message: dict[str, Any], edits: handles.Edits, clearance: Clearance, ours: bool
) -> Reply:
    route = call.route
    if edits:
        raw = jsontext.replace(raw, edits)
    if route.handles and (call.tool or not ours) and (sealed := route.handles.seal(raw, call.seals)) != raw:
        raw = sealed
    try:
        inspection = call.setup.inspector.inspect(raw, message, "result", clearance, call.seals, route.deep)
    except Refusal as refusal:  # past a limit, which is the server's doing
        refusal.status, refusal.code, refusal.outcome = 502, UPSTREAM_FAILED, "invalid"
        raise
    reply = Reply(inspection, clearance, _outcome(message) if ours else None, is_error="error" in message)
    if inspection.replacements and reply.outcome == "ok" and call.definition:
        schema = call.definition.output_schema
        if schema and get(message, "result", "structuredContent") is not None:
            try:
                schema.fit(inspection)
            except Refusal as refusal:
                reply.refusal = refusal
    return reply


def _clearance(call: Call, message: dict[str, Any], ours: bool) -> Clearance:
    if message.get("method") == "notifications/tasks":
        tool = call.tasks.get(str(get(message, "params", "taskId")))
        permit = call.agent.tool(tool) if tool else None
        return permit.results if permit else call.agent.strictest
    stray = not ours and ("method" not in message or not call.message.expects_reply)
    if stray or (not call.tool and call.message.method.startswith("tasks/")):
        return call.agent.strictest
    return call.permit.results


def _outcome(message: dict[str, Any]) -> Outcome:
    result = message.get("result")
    if not isinstance(result, dict):
        return "error" if "error" in message else "ok"
    if result.get("resultType") in ("input_required", "task"):
        return result["resultType"]  # type: ignore[no-any-return]
    return "tool_error" if result.get("isError") else "ok"


def _is_bare_progress(params: Any) -> bool:
    if not isinstance(params, dict):
        return False
    return all(key == "progressToken" or isinstance(value, int | float) for key, value in params.items())
