"""What each of the six decisions came to for one call, as far as its events say."""

from collections.abc import Iterator
from typing import Final, NamedTuple, get_args

from infra.store import Row
from schemas.events import STRENGTH, Step

# The outcomes of a forwarded call that brought no result, and what to say where the record gives no reason.
NO_RESULT: Final = {
    "cancelled": "The caller left",
    "unreachable": "The server could not be reached",
    "timeout": "The server did not answer in time",
    "unknown": "No closing event has been recorded",
}


class Verdict(NamedTuple):
    badge: str
    text: str
    rule: str = ""


def steps(call: Row, events: list[Row]) -> Iterator[tuple[str, Verdict]]:
    """Each step's verdict. One that left no record passed, unless the call had ended before it."""
    first, ended = events[0], False
    # Version 0.1 does not say at which step a caller left.
    last_step = first.get("step") or ("authorization" if call["target"] else "version")
    for name in get_args(Step):
        spoken = [it for it in events if it.get("step") == name and it["kind"] != "findings"]
        ends_here = first.get("outcome") == "not_forwarded" and name == last_step
        said = max(
            spoken or [first] * ends_here, key=lambda it: STRENGTH[it.get("decision", "pass")], default={}
        )
        verdict = Verdict(said.get("decision", "pass"), said.get("reason", ""), said.get("rule", ""))
        if name == "audit" and not said:
            verdict = Verdict("recorded", f"Chained at position {call['seq']:,}")
        elif ended and not said:
            verdict = Verdict("skipped", "Not reached")
        elif ends_here and verdict.badge == "pass":
            verdict = verdict._replace(badge="failed")
        elif name in ("arguments", "results"):
            verdict = _inspected(verdict, name == "arguments", call, events)
        elif not said:
            verdict = Verdict("pass", _passed(name, call, first))
        ended |= ends_here or verdict.badge == "block"
        yield name, verdict


def _passed(step: str, call: Row, first: Row) -> str:
    if step == "identity":
        return f"{call['agent']} acts for {call['person']}, says {call['issuer']}"
    if step == "version":
        return f"Declared {call['protocol_version']}" if call["protocol_version"] else ""
    return f"Granted by {first['grant']}" if first.get("grant") else ""


def _inspected(inline: Verdict, arguments: bool, call: Row, events: list[Row]) -> Verdict:
    """The inline tier's verdict on one direction, with what the deep tier found later."""
    theirs = [event for event in events if (event["n"] == 0) == arguments]
    came = any(event["kind"] in ("message", "close") and "body" in event for event in theirs)
    failed = call["outcome"] in NO_RESULT or inline.rule.startswith("upstream.")
    if not arguments and inline.badge == "pass" and (failed or not came):
        reason = inline.text or call["reason"] * (call["decision"] == "pass")
        return Verdict(
            "no result", reason or NO_RESULT.get(call["outcome"], "The server sent none"), inline.rule
        )
    allowed = call["argument_classes" if arguments else "result_classes"]
    text = inline.text or (f"Found, and allowed: {', '.join(allowed)}" if allowed else "")
    deep = [event for event in theirs if event["kind"] == "deep" and event.get("classes")]
    if not deep:
        unread = "" if call["classified"] == "full" else " so far: the deep tier has not read all of it"
        return inline._replace(text=text or f"Nothing found{unread}")
    found = {f"{it['cls']} ({it['rule']})" for event in deep for it in event["findings"]}
    later = f"The deep tier later found {', '.join(sorted(found or {c for e in deep for c in e['classes']}))}"
    missed = next((event["rule"] for event in deep if "rule" in event), "")
    badge = "missed" if missed and inline.badge == "pass" else inline.badge
    return Verdict(badge, f"{text}. {later}" if text else later, inline.rule or missed)
