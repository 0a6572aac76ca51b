"""The fifth decision: what of a server's message the agent may see."""

import json
from dataclasses import replace
from typing import Any

from msgspec import Struct

from gateway.exchange import listings
from gateway.exchange.received import Received
from gateway.exchange.values import Authorized, Cleared
from gateway.inspection import handles
from gateway.inspection.inspector import DeepScan, Inspection, blocked
from gateway.inspection.stand_ins import EXPLANATION
from gateway.policy.actions import Clearance
from gateway.protocol import jsontext
from gateway.protocol.jsontext import get
from gateway.refusal import Refusal
from schemas.events import Findings, Outcome

_GREETINGS = ("server/discover", "initialize")
_CREDENTIAL = Findings(
    cls="secret", rule="secret.upstream_credential", action="redact", count=1, fingerprints=[]
)
_SCRUBBED = Inspection(b"", b"", b"", "redact", "secret", ["secret"], [_CREDENTIAL])


class Verdict(Struct, frozen=True):
    """A message that may be released, once this is on record."""

    inspection: Inspection
    clearance: Clearance
    outcome: Outcome | None  # set if it answers the call
    has_content: bool = True  # bare progress is released without an event


def judge(
    cleared: Cleared, received: Received, served: listings.Served, deep: DeepScan | None
) -> Verdict | Refusal:
    """Seals the message's handles, cuts its lists, and masks its findings; or says why it is withheld."""
    call, message = cleared.call, received.value
    outcome = _outcome(message) if received.answers else None
    raw, change = _edited(call, received, served)
    clearance, sealed = _clearance(call, received), call.caller.seals.handles
    inspection = call.route.inspector.inspect(
        raw, message, "result", clearance, cleared.stand_ins, deep, None, cleared.echoes, sealed
    )
    if received.scrubbed:
        inspection.include(_SCRUBBED)
    if raw is not received.raw:
        inspection.strengthen("modify", change or "sealed a state handle to the person")
    if refusal := _objection(cleared, received, inspection, clearance):
        return replace(refusal, outcome=outcome or "cancelled", withheld=inspection)
    if inspection.classes and get(message, "result", "cacheScope") == "public":
        # What this agent may see of it is not what everyone may.
        inspection.wire = jsontext.replace(inspection.wire, listings.PRIVATE)
        inspection.strengthen("modify", "marked the result private")
    if received.answers and call.request.message.method in _GREETINGS and call.agent.gets_stand_ins:
        _explain_stand_ins(inspection)
    return Verdict(inspection, clearance, outcome, bool(inspection.classes) or not _is_bare_progress(message))


def _explain_stand_ins(inspection: Inspection) -> None:
    """Adds to the server's instructions, after they were inspected, since ours do give the model orders."""
    if isinstance(result := jsontext.parse_tolerantly(inspection.wire).get("result"), dict):
        theirs = result.get("instructions")
        text = f"{theirs}\n\n{EXPLANATION}" if theirs and isinstance(theirs, str) else EXPLANATION
        inspection.wire = jsontext.replace(
            inspection.wire, {("result", "instructions"): json.dumps(text).encode()}
        )
        inspection.strengthen("modify", "explained stand-ins in the instructions")


def _edited(call: Authorized, received: Received, served: listings.Served) -> tuple[bytes, str]:
    """The message with its handles sealed and its lists cut, and what was cut, in words."""
    tool, seals, change = call.opened.tool, call.caller.seals, ""
    edits = handles.seal_protocol(
        received.value, seals, call.opened.tasks, tool if call.request.modern else ""
    )
    if (tool or call.route.endpoint) and not call.request.modern:
        edits |= handles.seal_request_id(received.value, seals, tool)
    is_output = received.answers and call.request.message.method == "tools/call"
    if not is_output and isinstance(received.value.get("result"), dict):
        cuts, change = listings.edits_for(call, received, served)
        edits, change = edits | cuts, change if cuts else ""
    raw = jsontext.replace(received.raw, edits) if edits else received.raw
    if call.route.handles and (tool or not received.answers):
        sealed = call.route.handles.seal(raw, seals)
        raw = raw if sealed == raw else sealed
    return raw, change


def _objection(
    cleared: Cleared, received: Received, inspection: Inspection, clearance: Clearance
) -> Refusal | None:
    message = received.value
    if inspection.decision == "block":
        return blocked(inspection, clearance, "results")
    is_news = message.get("method") == "notifications/resources/updated"
    if is_news and not cleared.call.agent.find("resource", get(message, "params", "uri")):
        return Refusal("resource.denied", "withheld news of a resource that the agent may not read")
    if (
        inspection.wire is not inspection.original
        and received.answers
        and cleared.definition
        and _outcome(message) == "ok"
    ):
        schema = cleared.definition.output_schema
        if schema and get(message, "result", "structuredContent") is not None:
            return schema.objection(inspection.original, inspection.wire, inspection.masks_a_number)
    return None


def _clearance(call: Authorized, received: Received) -> Clearance:
    """The actions of the tool whose output this is. Where that is unknown, the strictest of them all."""
    message, asked = received.value, call.request.message
    if message.get("method") == "notifications/tasks":
        tool = call.opened.tasks.get(str(get(message, "params", "taskId")))
        permit = call.agent.find("tool", tool) if tool else None
        return permit.results if permit else call.agent.strictest
    stray = not received.answers and ("method" not in message or not asked.expects_reply)
    if stray or (not call.opened.tool and asked.method.startswith("tasks/")):
        return call.agent.strictest
    return call.permit.results


def _outcome(message: dict[str, Any]) -> Outcome:
    result = message.get("result")
    if not isinstance(result, dict):
        return "error" if "error" in message else "ok"
    if result.get("resultType") in ("input_required", "task"):
        return result["resultType"]  # type: ignore[no-any-return]
    return "tool_error" if result.get("isError") else "ok"


def _is_bare_progress(message: dict[str, Any]) -> bool:
    if message.get("method") != "notifications/progress" or not isinstance(message.get("params"), dict):
        return False
    params = message["params"].items()
    return all(key == "progressToken" or isinstance(value, int | float) for key, value in params)
