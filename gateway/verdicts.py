"""Puts a decision into the words and fields of the record."""

from typing import Any

from gateway.call import Call
from gateway.inspection import Inspection
from gateway.policy import Clearance
from gateway.protocol import messages, revisions
from gateway.refusal import Refusal
from schemas.classes import Direction

_KNOWN_VERSIONS = frozenset(revisions.served(legacy=True))
_KNOWN_METHODS = revisions.MODERN_METHODS | revisions.LEGACY_METHODS


def blocked(inspection: Inspection, clearance: Clearance, direction: Direction) -> Refusal:
    cls = inspection.cause
    rules = sorted(
        {found["rule"] for found in inspection.findings if (found["cls"], found["action"]) == (cls, "block")}
    )
    if cls == "mask":
        advice = "It stands for a value that you were not shown, and would overwrite it; leave that part out"
    else:
        advice = "Try again without it" if direction == "arguments" else "The server did run the call"
    reason = (
        f"the {direction} hold data of the class {cls} (rule {', '.join(rules)}). {advice}. "
        f"An operator can allow it with `{cls}: pass` under {clearance.key}"
    )
    return Refusal(f"{direction}.{cls}", reason, for_model=True, key=clearance.ruling(cls).key, advice_on="")


def of_inspection(
    call: Call, inspection: Inspection, clearance: Clearance, direction: Direction
) -> dict[str, Any]:
    fields: dict[str, Any] = {"decision": inspection.decision}
    if clearance.cleared:
        fields["cleared"] = clearance.cleared
    if inspection.decision == "redact":
        masked = sorted({found["cls"] for found in inspection.findings if found["action"] != "pass"})
        fields |= {"step": direction, "rule": f"{direction}.{inspection.cause}"}
        fields["reason"] = f"masked {', '.join(masked)} in the {direction}"
    elif inspection.decision == "modify":
        fields |= {"step": direction, "rule": f"{direction}.modified", "reason": inspection.cause}
    return fields | _of_shadow(call, inspection, direction) if call.shadow else fields


def of_refusal(call: Call, refusal: Refusal, inspection: Inspection | None) -> dict[str, Any]:
    """Masks the refusal's reason, for the caller as for the record."""
    refusal.reason = _masked_reason(call, refusal)
    if refusal.data and "requested" in refusal.data:
        refusal.data = {**refusal.data, "requested": call.quote(refusal.data["requested"])}
    fields = {"decision": refusal.decision, "step": call.step, "rule": refusal.rule, "reason": refusal.reason}
    return fields | _of_shadow(call, inspection, "results" if call.forwarded else "arguments")


def _masked_reason(call: Call, refusal: Refusal) -> str:
    reason, subject = refusal.reason, refusal.advice_on
    reason = reason.replace(subject, call.quote(subject)) if subject else reason
    return call.quote(reason, ours=subject is not None)


def _of_shadow(call: Call, inspection: Inspection | None, direction: Direction) -> dict[str, Any]:
    if call.shadow is None:
        return {}
    if isinstance(call.shadow, Refusal):
        decision, reason = "block", _masked_reason(call, call.shadow)
    else:
        found = [(found["cls"], found["rule"]) for found in inspection.findings] if inspection else []
        decision, cls = getattr(call.shadow, direction).decide(found)
        reason = "" if decision == "pass" else f"{cls} in the {direction}"
    return {"shadow_version": call.setup.version, "shadow_decision": decision, "shadow_reason": reason}


def describe(call: Call) -> dict[str, Any]:
    """Adds what was asked to the call's facts, masked. Returns what only its first event holds."""
    message, quote = call.message, call.quote
    method, target = message.method, call.tool or message.target
    version = revisions.declared(message, call.headers)
    call.facts["method"] = method if method in _KNOWN_METHODS else quote(method)
    # A pinned name has been examined already.
    call.facts["target"] = quote(target) if target and not call.definition else target
    call.facts["protocol_version"] = version if version in _KNOWN_VERSIONS else quote(version)
    first: dict[str, Any] = {}
    if trace := messages.trace_of(message.meta.get("traceparent") or call.headers.get("traceparent")):
        first["trace_id"], first["span_id"] = trace
    if call.verified:
        principal = call.token.principal
        if principal.name:
            first["person_name"] = principal.name
        if principal.actors:
            first["actors"] = principal.actors
    return first
