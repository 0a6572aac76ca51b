"""Numbers and closes the events of one call, and puts its decisions into the record's words."""

from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import Any

from gateway.audit.recorder import Recorder
from gateway.exchange.results import Verdict
from gateway.exchange.values import Cleared
from gateway.identity.principal import Principal
from gateway.identity.secret import Secret
from gateway.inspection.inspector import Inspection
from gateway.policy.actions import Clearance
from gateway.policy.permit import Permit
from gateway.policy.snapshot import ServedRoute, Snapshot
from gateway.protocol import messages, revisions
from gateway.protocol.messages import Message
from gateway.refusal import Refusal
from infra import metrics
from schemas import events
from schemas.classes import Direction
from schemas.clock import Clock
from schemas.events import STRENGTH, Decision, Outcome, Step

_KNOWN_METHODS = revisions.MODERN_METHODS | revisions.LEGACY_METHODS


class CallRecord:
    """The relay notes here what it learns about a call. Each method that writes returns what to wait for."""

    def __init__(self, snapshot: Snapshot, route: ServedRoute, recorder: Recorder, clock: Clock) -> None:
        self.step: Step = "version"  # the decision being taken
        self.secrets: list[Secret] = []  # which no quoted text may hold
        self.shadow: Permit | Refusal | None = None  # what a candidate policy says
        self.forwarded = self.closed = False
        self._route, self._clock, self._started = route.name, clock, clock.monotonic()
        self._number = 0
        self._decision: Decision = "pass"
        self._entitlements: dict[str, list[str]] = {}
        # What every event of the call holds, and what only its first does.
        self._every: dict[str, Any] = {"v": events.VERSION, "call": events.new_call_id()}
        self._every |= {"route": route.name, "server": route.uri}
        self._first: dict[str, Any] = {}
        self.note_policy(snapshot, recorder)

    @property
    def begun(self) -> bool:
        return self._number > 0

    @property
    def seconds(self) -> float:
        return self._clock.monotonic() - self._started

    def note_policy(self, snapshot: Snapshot, recorder: Recorder) -> None:
        self._inspector, self._recorder = snapshot.inspector, recorder
        self._every["policy_version"] = snapshot.version

    def note_route(self, route: ServedRoute) -> None:
        self._route = self._every["route"] = route.name

    def note_server(self, version: str | None) -> None:
        """Notes the revision that the server answered in, which is the caller's unless it was translated."""
        self._every["server_version"] = version or self._every["protocol_version"]

    def delegate(self) -> None:
        """The call is served as others, which have events of their own, so it needs none."""
        self.closed = True

    def note_caller(self, principal: Principal) -> None:
        self._every |= principal.fields
        self._entitlements = principal.entitlements
        if principal.name:
            self._first["person_name"] = principal.name
        if principal.actors:
            self._first["actors"] = principal.actors

    @property
    def id(self) -> str:
        return str(self._every["call"])

    @property
    def target(self) -> str:
        """As it is recorded: masked."""
        return str(self._every.get("target", ""))

    def note(self, **fields: Any) -> None:
        """Adds to the call's first event."""
        self._first |= fields

    def note_grant(self, permit: Permit) -> None:
        self._first["grant"] = permit.key

    def note_request(self, message: Message, headers: Mapping[str, str], tool: str, pinned: bool) -> None:
        """Notes what was asked, masked. A pinned tool's name has been examined already."""
        method, target, version = message.method, tool or message.target, revisions.declared(message, headers)
        self._every["method"] = method if method in _KNOWN_METHODS else self._excerpt(method)
        self._every["target"] = self._excerpt(target) if target and not pinned else target
        self._every["protocol_version"] = (
            version if version in revisions.KNOWN_VERSIONS else self._excerpt(version)
        )
        if trace := messages.trace_of(message.meta.get("traceparent") or headers.get("traceparent")):
            self._first["trace_id"], self._first["span_id"] = trace

    def request(self, cleared: Cleared) -> Awaitable[Any]:
        """Records the decision to forward the call."""
        if not cleared.inspection:
            return self._write({"decision": "pass"})
        return self._write(
            self._passed(cleared.inspection, cleared.call.permit.arguments), cleared.inspection
        )

    def result(self, verdict: Verdict, status: int) -> Awaitable[Any]:
        """Records a message that is about to be released. The first reply closes the call."""
        fields = self._passed(verdict.inspection, verdict.clearance)
        if verdict.outcome and not self.closed:
            return self.close(verdict.outcome, status, fields, verdict.inspection)
        return self._write(fields, verdict.inspection)

    def omission(self, refusal: Refusal) -> Awaitable[Any]:
        """Records that something was kept back from a call that goes on."""
        return self._write(self._refused(self.masked(refusal)), refusal.withheld)

    def refusal(self, masked: Refusal, status: int) -> Awaitable[Any]:
        """Closes the call with a refusal that `masked` has made fit."""
        return self.close(masked.outcome, status, self._refused(masked), masked.withheld)

    def close(
        self, outcome: Outcome, status: int, fields: dict[str, Any], inspection: Inspection | None = None
    ) -> Awaitable[Any]:
        """Writes the last event, which is also the first if the call was refused."""
        self.closed, seconds = True, self.seconds
        outcome = outcome if self.forwarded else "not_forwarded"
        fields |= {"outcome": outcome, "status": status, "duration_us": int(seconds * 1e6)}
        write = self._write(fields, inspection)
        metrics.CALLS.add((self._route, self._decision, outcome))
        metrics.CALL_SECONDS.observe((self._route,), seconds)
        return write

    def masked(self, refusal: Refusal) -> Refusal:
        """The refusal with the traffic that it quotes masked, for the caller as for the record."""
        reason, subject, data = refusal.reason, refusal.advice_on, refusal.data
        reason = reason.replace(subject, self._excerpt(subject)) if subject else reason
        if data and "requested" in data:
            data = {**data, "requested": self._excerpt(data["requested"])}
        return replace(refusal, reason=self._excerpt(reason, advice=subject is not None), data=data)

    def _excerpt(self, text: str, advice: bool = False) -> str:
        return self._inspector.excerpt(text, *self.secrets, advice=advice)

    @property
    def _direction(self) -> Direction:
        return "results" if self.forwarded else "arguments"

    def _write(self, fields: dict[str, Any], inspection: Inspection | None = None) -> Awaitable[Any]:
        first = not self.begun
        if STRENGTH[fields["decision"]] > STRENGTH[self._decision]:
            self._decision = fields["decision"]
        record: Any = {
            **self._every,
            "kind": "call" if first else "close" if "outcome" in fields else "message",
            "n": self._number,
            "time": int(self._clock.time() * 1e6),
            **(self._first if first else {}),
            **fields,
        }
        if self.shadow:
            record |= self._shadowed(self.shadow, inspection)
        write, numbers = self._recorder.write(record, inspection, self._entitlements if first else None)
        self._number += numbers
        for found in inspection.findings if inspection else ():
            metrics.FINDINGS.add((self._route, self._direction, found["cls"]), found["count"])
        return write

    def _passed(self, inspection: Inspection, clearance: Clearance) -> dict[str, Any]:
        fields: dict[str, Any] = {"decision": inspection.decision}
        direction = self._direction
        if clearance.cleared:
            fields["cleared"] = clearance.cleared
        if inspection.decision == "redact":
            masked = sorted({found["cls"] for found in inspection.findings if found["action"] != "pass"})
            fields |= {"step": direction, "rule": f"{direction}.{inspection.cause}"}
            fields["reason"] = f"masked {', '.join(masked)} in the {direction}"
        elif inspection.decision == "modify":
            fields |= {"step": direction, "rule": f"{direction}.modified", "reason": inspection.cause}
        return fields

    def _refused(self, masked: Refusal) -> dict[str, Any]:
        return {"decision": masked.decision, "step": self.step, "rule": masked.rule, "reason": masked.reason}

    def _shadowed(self, shadow: Permit | Refusal, inspection: Inspection | None) -> dict[str, Any]:
        if isinstance(shadow, Refusal):
            decision, reason = "block", self.masked(shadow).reason
        else:
            found = [(found["cls"], found["rule"]) for found in inspection.findings] if inspection else []
            decision, cls = (shadow.results if self.forwarded else shadow.arguments).decide(found)
            reason = "" if decision == "pass" else f"{cls} in the {self._direction}"
        version = self._every["policy_version"]
        return {"shadow_version": version, "shadow_decision": decision, "shadow_reason": reason}
