"""Tries one imagined call against a policy."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from console.parsing import choose
from gateway.identity.principal import Principal
from gateway.inspection.inspector import Inspector, blocked
from gateway.policy.actions import Clearance
from gateway.policy.grants import RoutePolicy
from gateway.refusal import Refusal
from schemas.classes import Direction
from schemas.config import Config
from schemas.config.base import AnyCase, Section
from schemas.config.policy import Names
from schemas.events import STRENGTH, Decision


class Question(Section):
    """A call to ask about."""

    route: str | None = None
    agent: str | None = None
    person: str = "someone"
    scopes: Names = []
    groups: Names = []
    roles: Names = []
    claims: dict[str, JsonValue] = {}
    tool: str | None = None
    resource: str | None = None
    prompt: str | None = None
    arguments: dict[str, JsonValue] = {}
    result: JsonValue = None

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
        route = choose("route", question.route, self._config.routes)
        agent = question.agent or choose("agent", None, self._config.routes[route].agents)
        held: Any = {name: frozenset(getattr(question, name)) for name in ("scopes", "groups", "roles")}
        principal = Principal(
            "", question.person, agent, claims={"sub": question.person, **question.claims}, **held
        )
        named = {
            "tools/call": question.tool,
            "resources/read": question.resource,
            "prompts/get": question.prompt,
        }
        method, target = next((method, target) for method, target in named.items() if target is not None)
        steps = []
        try:
            permit = (
                RoutePolicy(self._config, route).agent(agent).authorize(principal, method, target or " ", {})
            )
            steps.append(Step("pass", "granted", f"the agent {agent} may use {target}", permit.key))
            sent = {"uri" if question.resource else "name": target, "arguments": question.arguments}
            forwarded = self._inspect(sent, permit.arguments, "arguments", steps)
            permit.check_arguments(forwarded["arguments"], principal)
            if question.result is not None:
                self._inspect(question.result, permit.results, "results", steps)
        except Refusal as refusal:
            steps.append(Step("block", refusal.rule, refusal.reason, refusal.key))
        return steps

    def _inspect(self, value: Any, clearance: Clearance, direction: Direction, steps: list[Step]) -> Any:
        kind = "arguments" if direction == "arguments" else "result"
        inspection = self._inspector.inspect(json.dumps(value).encode(), {}, kind, clearance)  # type: ignore[arg-type]
        if inspection.decision == "block":
            raise blocked(inspection, clearance, direction)
        for found in inspection.findings:
            cls, action = found["cls"], found["action"]
            reason = f"{cls} in the {direction} (rule {found['rule']}): {action}"
            key = clearance.ruling(cls, found["rule"]).key
            steps.append(Step("pass" if action == "pass" else "redact", f"{direction}.{cls}", reason, key))
        return json.loads(inspection.wire)
