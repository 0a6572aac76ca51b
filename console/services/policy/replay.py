"""What a candidate policy would have decided about recorded calls."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from console.services.policy.history import RecordedCall
from detectors import Scanner, marker
from gateway.approvals.holds import Holds
from gateway.identity.principal import Principal
from gateway.policy.grants import RoutePolicy
from gateway.policy.permit import Permit
from gateway.protocol.messages import RESPONSE
from gateway.protocol.revisions import LEGACY, LEGACY_METHODS, MODERN_METHODS
from gateway.refusal import Refusal
from schemas.classes import PSEUDONYM_RESTORED, RESTORED
from schemas.config import Config
from schemas.events import STRENGTH, Decision

# A block under any other rule, such as a lying header or a quarantine, stands whatever the policy says.
_POLICY_RULES: tuple[str, ...] = (
    "agent.denied",
    "tool.denied",
    "resource.",
    "prompt.",
    "scope.",
    "group.",
    "role.",
    "issuer.",
)
_POLICY_RULES += ("arguments.", "results.", "method.unknown", "version.unsupported", "approval.")
_ARGUMENT_RULES = ("arguments.schema", "arguments.claim")
_MASK = marker("email").removesuffix("email]")


@dataclass
class Verdict:
    decision: Decision = "pass"
    reason: str = ""
    unsure: list[str] = field(default_factory=list)

    def strengthen(self, decision: Decision, reason: str) -> None:
        if STRENGTH[decision] > STRENGTH[self.decision]:
            self.decision, self.reason = decision, reason


class Replay:
    def __init__(self, current: Config, candidate: Config) -> None:
        self._candidate = candidate
        self._policies = {name: RoutePolicy(candidate, name) for name in candidate.routes}
        self._current = {name: RoutePolicy(current, name) for name in current.routes}
        self._scanner = Scanner(candidate.classes) if candidate.classes != current.classes else None
        self._holds, self._holds_now = Holds(candidate), Holds(current)
        self._marks: dict[tuple[str, ...], datetime] = {}  # when each agent last read untrusted content

    def judge(self, call: RecordedCall) -> Verdict:
        """Calls must come in order, since what an agent has read decides what it may send."""
        row = call.row
        if row["decision"] == "block" and (
            not row["rule"].startswith(_POLICY_RULES) or row["rule"] == "arguments.stand_in"
        ):
            return Verdict("block")
        verdict = Verdict(unsure=["its body has been erased"] if call.erased else [])
        held: Any = {name: frozenset(values) for name, values in call.entitlements.items()}
        principal = Principal(
            row["issuer"], row["person"], row["agent"], claims={"sub": row["person"]}, **held
        )
        try:
            self._check_route(row)
            if call.unattended and row["agent"] not in self._candidate.machines:
                raise Refusal("identity.no_person", f"the agent {row['agent']} is not one of `machines`")
            permit = self._permit(self._policies, call, principal, verdict)
            self._weigh(call, permit, "arguments", verdict)
            self._check_arguments(call, permit, principal, verdict)
            self._check_holds(call, permit, principal, verdict)
            self._weigh(call, permit, "results", verdict)
        except Refusal as refusal:
            verdict.strengthen("block", refusal.reason)
        if call.modified:
            verdict.strengthen("modify", "as before")
        if verdict.decision != "block" and row["decision"] == "block" and row["outcome"] == "not_forwarded":
            verdict.unsure.append("it was never forwarded, so its result is unknown")
        return verdict

    def _check_route(self, row: dict[str, Any]) -> None:
        route, version = self._candidate.routes.get(row["route"]), row["protocol_version"] or LEGACY[-1]
        if route is None:
            raise Refusal("route.unknown", f"there is no route {row['route']}")
        legacy = version in LEGACY
        if (legacy and not route.legacy) or (row["rule"] == "version.unsupported" and not legacy):
            raise Refusal("version.unsupported", f"revision {version} is not served")
        if row["method"] not in (*(LEGACY_METHODS if legacy else MODERN_METHODS), *route.methods):
            raise Refusal("method.unknown", f"the method {row['method']} is not served")

    def _permit(
        self, policies: dict[str, RoutePolicy], call: RecordedCall, principal: Principal, verdict: Verdict
    ) -> Permit:
        method, target = call.row["method"], call.row["target"]
        if _MASK in target:
            verdict.unsure.append("its target is masked")
        method = "tools/call" if method.startswith(("tasks/", RESPONSE)) and target else method
        agent = policies[call.row["route"]].agent(principal)
        return agent.authorize(method, target, call.params or {})

    def _weigh(self, call: RecordedCall, permit: Permit, direction: Any, verdict: Verdict) -> None:
        found = set(call.found[direction])
        for payload in call.payloads[direction] if self._scanner else ():
            assert self._scanner
            found |= {
                (f.cls, f.rule) for f in self._scanner.scan_text(payload) if f.cls in self._candidate.classes
            }
        for cls, rule in found:
            received = rule == PSEUDONYM_RESTORED and cls in permit.arguments.receives
            # The record names a pseudonym that went back where it came from as it does a sealed value.
            if rule in RESTORED and not received and (permit.outbound or rule == PSEUDONYM_RESTORED):
                verdict.strengthen("block", f"a hidden {cls} may not go to this tool")
        decision, cls = getattr(permit, direction).decide(sorted(found))
        verdict.strengthen(decision, f"{cls} in the {direction}")

    def _check_arguments(
        self, call: RecordedCall, permit: Permit, principal: Principal, verdict: Verdict
    ) -> None:
        schema, claims = _argument_rules(permit)
        if call.row["method"] != "tools/call" or not (schema or claims):
            return
        doubts = {
            "its arguments were not stored whole": call.params is None,
            "an argument rule applies to masked values": _MASK in str(call.params),
            "tokens' claims are not recorded": any(path != ["sub"] for path in claims.values()),
        }
        if any(doubts.values()) and self._same_rules_applied(call, principal, (schema, claims)):
            if call.row["rule"] in _ARGUMENT_RULES:
                verdict.strengthen("block", "as before")
            return
        verdict.unsure += [doubt for doubt, holds in doubts.items() if holds]
        permit.check_arguments((call.params or {}).get("arguments"), principal)

    def _check_holds(
        self, call: RecordedCall, permit: Permit, principal: Principal, verdict: Verdict
    ) -> None:
        row, arguments = call.row, (call.params or {}).get("arguments")
        policy, who = self._policies[row["route"]], (principal.owner, principal.agent)
        if row["method"] == "tools/call" and not call.approved:  # what was approved would be again
            is_masked = call.params is None or _MASK in str(arguments)
            if is_masked and any(approval.when for _, approval, _ in permit.approvals):
                verdict.unsure.append("an approval's condition applies to masked values")
            if asked := permit.approval(arguments):
                raise Refusal("approval.required", f"it would be held for approval ({asked[1]})")
            memory = timedelta(seconds=self._candidate.alerts.memory_seconds)
            is_marked = who in self._marks and row["time"] - self._marks[who] <= memory
            if is_marked and (risk := self._holds.risk(policy, row["target"], arguments)):
                if not risk.is_certain:
                    verdict.unsure.append("the record does not say which destinations were known")
                was_let_through = (
                    self._holds_now.is_contained(principal) and row["outcome"] != "not_forwarded"
                )
                if risk.is_certain or not was_let_through:
                    raise Refusal("approval.required", f"its agent is contained, and {risk.why}")
        is_untrusted = "untrusted" in policy.labels(row["method"], row["target"])
        has_injection = any(cls == "injection" for cls, _ in call.found["results"])
        if (
            (is_untrusted or has_injection)
            and row["outcome"] != "not_forwarded"
            and self._holds.is_contained(principal)
        ):
            self._marks[who] = row["time"]

    def _same_rules_applied(self, call: RecordedCall, principal: Principal, rules: tuple[Any, Any]) -> bool:
        try:
            return _argument_rules(self._permit(self._current, call, principal, Verdict())) == rules
        except (Refusal, KeyError):
            return False


def _argument_rules(permit: Permit) -> tuple[Any, dict[str, list[str]]]:
    grant = permit.grants[-1][1]
    return getattr(grant, "arguments_schema", None), getattr(grant, "equals_claim", {})
