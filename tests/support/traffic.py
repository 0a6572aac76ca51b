"""Events as the gateway writes them, for tests of what comes after it."""

import os
from hashlib import sha256

from schemas import events


def call_events(
    person="ada", *, arguments=b"{}", result=b"{}", opening=(), closing=(), findings=(), **shared
):
    """A forwarded call's two events. `opening` and `closing` add to one record each, `shared` to both."""
    call_id, time = shared.pop("call", None) or events.new_call_id(), shared.pop("time", None) or events.now()
    common = {
        "v": 1,
        "call": call_id,
        "person": person,
        "issuer": "https://id.example.com",
        "agent": "support-bot",
        "route": "crm",
        "server": "https://mcp.example.com/crm/mcp",
        "method": "tools/call",
        "target": "get_customer",
        "protocol_version": "2026-07-28",
        "policy_version": "3f1c9a7be02d4c58",
        "decision": "pass",
        **shared,
    }
    first = {**common, "kind": "call", "n": 0, "time": time, "grant": "routes.crm.agents.support-bot.tools"}
    last = {**common, "kind": "close", "n": 1, "time": time + 1500, "outcome": "ok", "status": 200}
    last["duration_us"] = 500 + int.from_bytes(os.urandom(2))
    return [
        events.encode(first | dict(opening), {}, arguments),
        events.encode(last | dict(closing), {"findings": list(findings)} if findings else {}, result),
    ]


def finding(value, cls="email", action="redact", fingerprint=None):
    fingerprint = fingerprint or sha256(value.encode()).hexdigest()[:16]
    return {"cls": cls, "rule": cls, "action": action, "count": 1, "fingerprints": [fingerprint]}
