"""Tries one imagined call against a policy."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, JsonValue, model_validator

from console.parsing import choose
from detectors import MessageKind
from gateway.approvals.holds import Holds, needs
from gateway.identity import development
from gateway.identity.principal import Principal, as_machine
from gateway.identity.verifier import require_person
from gateway.inspection.inspector import Inspector, blocked
from gateway.policy.grants import RoutePolicy
from gateway.policy.permit import Permit
from gateway.refusal import Refusal
from schemas.classes import Direction
from schemas.config import Config
from schemas.config.base import AnyCase, OneOrMore, Section
from schemas.config.policy import Names
from schemas.events import STRENGTH, Decision

Held = Annotated[Names, OneOrMore]  # what a token holds


class Question(Section):
    """A call to ask about."""

    route: str | None = None
    agent: str | None = None
    person: str = "someone"
    issuer: str | None = None
    unattended: bool = False
    scopes: Held = Field([], validation_alias=AliasChoices("scopes", "scope"))
    groups: Held = Field([], validation_alias=AliasChoices("groups", "group"))
    roles: Held = Field([], validation_alias=AliasChoices("roles", "role"))
    claims: dict[str, JsonValue] = {}
    tool: str | None = None
    resource: str | None = None
    prompt: str | None = None
    arguments: dict[str, JsonValue] = {}
    result: JsonValue = None
    marked: bool = False

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if sum(name is not None for name in (self.tool, self.resource, self.prompt)) != 1:
            raise ValueError("name one of tool, resource and prompt")
        return self


class Case(Question):
    name: str = ""
    expect: Annotated[Decision, AnyCase]
    rule: str | None = None


class Cases(Section):
    cases: Annotated[list[Case], Field(min_length=1)]


@dataclass(frozen=True)
class Step:
    decision: Decision
    rule: str
    reason: str
    key: str  # the configuration key that decides; empty for a default


def strongest(steps: list[Step]) -> Step:
    return max(steps, key=lambda step: STRENGTH[step.decision])


class Trial:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._inspector = Inspector(config, fingerprint_key=b"")

    def run(self, question: Question) -> list[Step]:
        """What each decision would be, in order, up to the first that blocks."""
        config, route = self._config, choose("route", question.route, self._config.routes)
        named = {
            "tools/call": question.tool,
            "resources/read": question.resource,
            "prompts/get": question.prompt,
        }
        method, target = next((method, target) for method, target in named.items() if target is not None)
        principal, steps = self._principal(question, route), []
        try:
            require_person(principal)
            permit = RoutePolicy(config, route).agent(principal).authorize(method, target or " ", {})
            steps.append(Step("pass", "granted", f"the agent {principal.agent} may use {target}", permit.key))
            sent = {"uri" if question.resource else "name": target, "arguments": question.arguments}
            forwarded = self._inspect(sent, permit, "arguments", steps)
            permit.check_arguments(forwarded["arguments"], principal)
            if question.tool is not None:
                self._check_holds(question, route, principal, permit, forwarded["arguments"], steps)
            if question.result is not None:
                self._inspect(question.result, permit, "results", steps)
        except Refusal as refusal:
            steps.append(Step("block", refusal.rule, refusal.reason, refusal.key))
        return steps

    def _check_holds(
        self,
        question: Question,
        route: str,
        principal: Principal,
        permit: Permit,
        arguments: Any,
        steps: list[Step],
    ) -> None:
        holds, policy = Holds(self._config), RoutePolicy(self._config, route)
        if asked := permit.approval(arguments):
            raise Refusal(
                "approval.required", f"the call is held for approval by {needs(asked[0])}", key=asked[1]
            )
        if holds.is_contained(principal) and (risk := holds.risk(policy, str(question.tool), arguments)):
            held = f"the call is held for approval by the person: {risk.why}"
            held += "" if risk.is_certain else ", unless the person has allowed it or a private tool gave it"
            if question.marked:
                raise Refusal("approval.required", held, key=permit.key)
            reason = f"the agent is contained, so once it has read untrusted content {held}"
            steps.append(Step("pass", "contained", reason, permit.key))

    def _principal(self, question: Question, route: str) -> Principal:
        agent = question.agent or choose("agent", None, self._config.routes[route].agents)
        issuer = question.issuer or next((each.issuer for each in self._config.issuers), development.ISSUER)
        held: Any = {name: frozenset(getattr(question, name)) for name in ("scopes", "groups", "roles")}
        if not question.unattended:
            return Principal(
                issuer, question.person, agent, claims={"sub": question.person, **question.claims}, **held
            )
        why = "its agent is not one of `machines`"
        return as_machine(
            Principal(issuer, "", agent, "machine", why, claims=question.claims, **held),
            self._config.machines,
        )

    def _inspect(self, value: Any, permit: Permit, direction: Direction, steps: list[Step]) -> Any:
        kind: MessageKind = "arguments" if direction == "arguments" else "result"
        clearance, observed = getattr(permit, direction), getattr(permit.observed, direction, None)
        inspection = self._inspector.inspect(json.dumps(value).encode(), {}, kind, clearance)
        if inspection.decision == "block":
            raise blocked(inspection, clearance, direction)
        for found in inspection.findings:
            cls, action = found["cls"], found["action"]
            reason = f"{cls} in the {direction} (rule {found['rule']}): {action}"
            ruling = (observed or clearance).ruling(cls, found["rule"])
            if ruling.action != action:
                reason += f", since the route only observes; otherwise {ruling.action}"
            steps.append(
                Step("pass" if action == "pass" else "redact", f"{direction}.{cls}", reason, ruling.key)
            )
        return json.loads(inspection.wire)
