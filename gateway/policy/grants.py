"""Which tools, resources and prompts an agent may use, and on what terms. All else is denied."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from gateway.identity.principal import Principal
from gateway.policy.actions import DECISIONS, PASS, Clearance, Ruling
from gateway.protocol.jsontext import get
from gateway.refusal import Refusal
from schemas.classes import DEFAULT_ACTIONS, GROUPS, Direction
from schemas.config import Config
from schemas.config.checks import labels_by_tool
from schemas.config.policy import Agent, Grant, RateLimit, ToolGrant
from schemas.events import STRENGTH, Label
from schemas.globs import Globs, overlap

MAX_DECODING_ROUNDS = 5

_DOT_SEGMENT = re.compile(r"(?:^|[/\\:=])\.\.[. ]*(?:[/\\;?#&]|$)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_TEMPLATE_VARIABLE = re.compile(r"\{[^{}]*\}")


@dataclass(frozen=True)
class Permit:
    """The terms on which a call may go ahead."""

    key: str
    arguments: Clearance
    results: Clearance
    grants: tuple[tuple[str, Grant], ...]  # the agent's, then the tool's, each under its key

    @cached_property
    def rate_limits(self) -> list[tuple[str, RateLimit]]:
        return [(f"{key}.rate_limits", limit) for key, grant in self.grants for limit in grant.rate_limits]

    @cached_property
    def _scopes(self) -> frozenset[str]:
        return frozenset(scope for _, grant in self.grants for scope in grant.require.scopes)

    @cached_property
    def _memberships(self) -> list[tuple[str, str, list[str]]]:
        return [
            (key, noun, wanted)
            for key, grant in self.grants
            for noun, wanted in (("group", grant.require.groups), ("role", grant.require.roles))
            if wanted
        ]

    @cached_property
    def _schema(self) -> Any:
        from schemas.validation import compile_schema

        return compile_schema(getattr(self.grants[-1][1], "arguments_schema", None) or {})

    def check_membership(self, principal: Principal) -> None:
        for key, noun, wanted in self._memberships:
            if (principal.groups if noun == "group" else principal.roles).isdisjoint(wanted):
                reason = f"the person needs the {noun} {' or '.join(wanted)} ({key}.require)"
                raise Refusal(f"{noun}.missing", reason, key=f"{key}.require.{noun}s")

    def check_scopes(self, principal: Principal) -> None:
        if missing := principal.lacks(self._scopes):
            key = next(key for key, grant in self.grants if missing & set(grant.require.scopes))
            reason = f"the token needs the scope {' '.join(sorted(missing))} ({key}.require)"
            challenge = {"error": "insufficient_scope", "scope": " ".join(sorted(self._scopes))}
            raise Refusal("scope.missing", reason, status=403, data=challenge, key=f"{key}.require.scopes")

    def check_arguments(self, arguments: Any, principal: Principal) -> None:
        key, grant = self.grants[-1]
        if not isinstance(grant, ToolGrant):
            return
        for name, path in grant.equals_claim.items():
            claim, argument = get(principal.claims, *path), get(arguments, name)
            if claim is None or type(argument) is not type(claim) or argument != claim:
                reason = f"the argument {name} must equal the caller's {'.'.join(path)} claim"
                raise Refusal("arguments.claim", reason, for_model=True, key=f"{key}.equals_claim.{name}")
        if grant.arguments_schema:
            for error in self._schema.iter_errors({} if arguments is None else arguments):
                place = ".".join(map(str, ["arguments", *error.instance_path]))
                reason = f"{place}: {error.message} ({key}.arguments_schema)"
                raise Refusal("arguments.schema", reason, for_model=True, key=f"{key}.arguments_schema")


class AgentPolicy:
    """One agent on one route. Each permit is worked out once, when it is first needed."""

    def __init__(self, name: str, key: str, settings: Agent, defaults: Mapping[Direction, Any]) -> None:
        self.name, self.key, self._settings, self._defaults = name, key, settings, defaults
        self._tools = Globs(settings.tools)
        self._prompts = Globs.of(settings.prompts)
        self._resources = Globs.of(settings.resources)
        self._permits: dict[str, Permit] = {}
        self.general = self._permit(((key, settings),))

    def authorize(self, principal: Principal, method: str, target: str, params: Mapping[str, Any]) -> Permit:
        permit = self.general
        if method == "tools/call":
            permit = self.tool(target) or self._deny("tool", target)
        elif method == "prompts/get" or (
            method == "completion/complete" and get(params, "ref", "type") == "ref/prompt"
        ):
            if target not in self._prompts:
                self._deny("prompt", target)
        elif method == "subscriptions/listen":
            uris = get(params, "notifications", "resourceSubscriptions") or []
            for uri in uris if isinstance(uris, list) else [uris]:
                if not self.may_read(uri):
                    self._deny("resource", str(uri))
        elif target and not method.startswith("tasks/") and not self.may_read(target):
            self._deny("resource", target)
        permit.check_membership(principal)
        permit.check_scopes(principal)
        return permit

    def tool(self, name: str) -> Permit | None:
        """The most specific name or glob decides alone."""
        pattern = self._tools.best(name)
        if pattern is None:
            return None
        if pattern not in self._permits:
            grant = (f"{self.key}.tools.{pattern}", self._settings.tools[pattern])
            self._permits[pattern] = self._permit((*self.general.grants, grant))
        return self._permits[pattern]

    def lists_tool(self, name: str, principal: Principal) -> bool:
        """A missing scope hides nothing, since the client can ask for it."""
        if (permit := self.tool(name)) is None:
            return False
        try:
            permit.check_membership(principal)
        except Refusal:
            return False
        return True

    def may_prompt(self, name: Any) -> bool:
        return isinstance(name, str) and name in self._prompts

    def may_read(self, uri: Any) -> bool:
        """True only if the URI stays inside a grant however the server decodes and resolves it."""
        if not isinstance(uri, str):
            return False
        if "*" in self._settings.resources or uri in self._settings.resources:
            return True
        decoded = uri
        for _ in range(MAX_DECODING_ROUNDS):
            decoded = unicodedata.normalize("NFKC", unquote(decoded))
        if unquote(decoded) != decoded or _CONTROL.search(decoded) or _DOT_SEGMENT.search(decoded):
            return False
        # A query or a fragment must not be what satisfies the glob's ending.
        located = uri.partition("#")[0]
        by_path = {glob for glob, _ in self._resources.matches(located.partition("?")[0])}
        return bool(by_path) or any("?" in glob for glob, _ in self._resources.matches(located))

    def lists_template(self, template: Any) -> bool:
        if not isinstance(template, str):
            return False
        return any(overlap(_TEMPLATE_VARIABLE.sub("*", template), glob) for glob in self._settings.resources)

    @cached_property
    def strictest(self) -> Clearance:
        """For a result that arrives without its call, and so could be any tool's."""
        rulings = dict(self.general.results.rulings)
        for permit in filter(None, map(self.tool, self._settings.tools)):
            for cls, ruling in permit.results.rulings.items():
                if STRENGTH[DECISIONS[ruling.action]] > STRENGTH[DECISIONS[rulings.get(cls, PASS).action]]:
                    rulings[cls] = ruling
        return Clearance(rulings, self.general.results.key)

    def _deny(self, noun: str, target: str) -> Any:
        key = f"{self.key}.{noun}s"
        reason = f"the agent {self.name} may not use the {noun} {target}. To allow it, add it to {key}"
        raise Refusal(f"{noun}.denied", reason, key=key, advice_on=target)

    def _permit(self, grants: tuple[tuple[str, Grant], ...]) -> Permit:
        key, last = grants[-1]
        ignored = Globs.of(last.ignore_rules) if isinstance(last, ToolGrant) and last.ignore_rules else None

        def clearance(direction: Direction) -> Clearance:
            rulings: dict[str, Ruling] = {}
            layers = [(f"{where}.{direction}", getattr(grant, direction)) for where, grant in grants]
            for where, actions in [("", self._defaults[direction]), *layers]:
                for name in sorted(actions, key=lambda name: name not in GROUPS):
                    ruling = Ruling(actions[name], where and f"{where}.{name}")
                    rulings |= dict.fromkeys(GROUPS.get(name, (name,)), ruling)
            return Clearance(rulings, f"{key}.{direction}", ignored)

        return Permit(key, clearance("arguments"), clearance("results"), grants)


class RoutePolicy:
    def __init__(self, config: Config, route: str, *, shadow: bool = False) -> None:
        settings = config.routes[route]
        self._key = f"routes.{route}.{'shadow' if shadow else 'agents'}"
        self._settings = (settings.shadow or {}) if shadow else settings.agents
        self._agents: dict[str, AgentPolicy] = {}
        self._labels, self._route_labels = labels_by_tool(settings), settings.labels or []
        self._defaults = {
            direction: {**actions, **{name: getattr(cls, direction) for name, cls in config.classes.items()}}
            for direction, actions in DEFAULT_ACTIONS.items()
        }

    def agent(self, name: str) -> AgentPolicy:
        if name not in self._agents:
            if name not in self._settings:
                reason = (
                    f"the agent {name} has no access to this server. To give it some, add it to {self._key}"
                )
                raise Refusal("agent.denied", reason, status=403, key=self._key, advice_on="")
            self._agents[name] = AgentPolicy(
                name, f"{self._key}.{name}", self._settings[name], self._defaults
            )
        return self._agents[name]

    def labels(self, method: str, target: str) -> list[Label]:
        if method == "tools/call":
            for _, labels in self._labels.matches(target):
                return labels
            return self._route_labels
        return [label for label in self._route_labels if label != "outbound"] if target else []
