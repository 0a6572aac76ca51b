"""Which tools, resources and prompts an agent may use, and on what terms. All else is denied."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from gateway.identity.principal import Principal
from gateway.policy.actions import PASS, Clearance, Ruling, rulings_of
from gateway.policy.permit import Permit
from gateway.policy.resources import Resources
from gateway.protocol.jsontext import get
from gateway.refusal import Refusal
from schemas.classes import DEFAULT_ACTIONS, GROUPS, Direction
from schemas.config import Config
from schemas.config.policy import Agent, Grant, ToolGrant, keyed_grants
from schemas.config.reach import labels_by_tool
from schemas.events import Label
from schemas.globs import Globs, Selection


class RoutePolicy:
    """One route's `agents`, or its `shadow`."""

    def __init__(self, config: Config, route: str, *, shadow: bool = False) -> None:
        self._route = settings = config.routes[route]
        self._key = f"routes.{route}.{'shadow' if shadow else 'agents'}"
        self._settings = (settings.shadow or {}) if shadow else settings.agents
        self._agents = Globs(self._settings)
        self._grants: dict[str, list[AgentGrant]] = {}
        self._labels = labels_by_tool(settings)
        self._destinations = Globs(
            {name: it.destinations for name, it in settings.tools.items() if it.destinations is not None}
        )
        all_labels = [settings.labels, *(tool.labels for tool in settings.tools.values())]
        self.has_outbound = any("outbound" in labels for labels in all_labels if labels)
        self._places = Globs(
            {name: tool.place for name, tool in settings.tools.items() if tool.place is not None}
        )
        self._profile, self._profile_key = config.profile_of(route), f"routes.{route}.profile"
        self._defaults = {
            direction: {**actions, **{name: getattr(cls, direction) for name, cls in config.classes.items()}}
            for direction, actions in DEFAULT_ACTIONS.items()
        }

    def agent(self, principal: Principal) -> "AgentPolicy":
        """The grants of the key that names the principal's agent with the most literal text."""
        if (pattern := self._agents.best(principal.agent)) is None:
            name = principal.agent
            reason = f"the agent {name} has no access to this server. To give it some, add it to {self._key}"
            raise Refusal("agent.denied", reason, status=403, key=self._key, advice_on="")
        if pattern not in self._grants:
            grants = keyed_grants(f"{self._key}.{pattern}", self._settings[pattern])
            self._grants[pattern] = [AgentGrant(self, *grant) for grant in grants]
        return AgentPolicy(principal, self._grants[pattern])

    def labels(self, method: str, target: str) -> list[Label]:
        if method == "tools/call":
            return self._labels.get(target, self._route.labels or [])
        return [label for label in self._route.labels or [] if label != "outbound"] if target else []

    def destinations(self, tool: str) -> list[str]:
        """The arguments that say where the tool sends."""
        return self._destinations.get(tool, [])

    def place(self, tool: str) -> list[str] | None:
        """The arguments that name the tool's place, if the route says which."""
        return self._places.get(tool, None)

    def permit(self, grants: tuple[tuple[str, Grant], ...], outbound: bool) -> Permit:
        """Lays the profile over the defaults, and the agent's and then the tool's own actions over that."""
        key, last = grants[-1]
        ignored = Globs.of(last.ignore_rules) if isinstance(last, ToolGrant) and last.ignore_rules else None

        def clearance(direction: Direction) -> Clearance:
            rulings, own = rulings_of(self._defaults[direction], ""), dict[str, Ruling]()
            for cls, ruling in rulings_of(getattr(self._profile, direction), "").items():
                if not outbound or ruling.strictness > rulings.get(cls, PASS).strictness:
                    rulings[cls] = ruling._replace(key=self._profile_key)
            for where, grant in grants:
                own |= rulings_of(getattr(grant, direction), f"{where}.{direction}")
            restores = [cls for name in self._profile.restores for cls in GROUPS.get(name, (name,))]
            receives = {*own, *(() if outbound else restores)}
            rulings |= own
            passing = frozenset(cls for cls in receives if rulings.get(cls, PASS).action == "pass")
            return Clearance(rulings, f"{key}.{direction}", ignored, passing)

        permit = Permit(key, clearance("arguments"), clearance("results"), grants, outbound)
        if not self._route.observe:
            return permit
        return replace(
            permit,
            arguments=permit.arguments.observing(),
            results=permit.results.observing(),
            observed=permit,
        )


class AgentGrant:
    """One of an agent's grants. Each of its permits is worked out once, when it is first needed."""

    def __init__(self, route: RoutePolicy, key: str, settings: Agent) -> None:
        self.key, self.settings, self._route = key, settings, route
        self.tools, self.prompts = Selection(settings.tools), Selection(settings.prompts)
        self.resources = Resources(settings.resources)
        self.general = route.permit(((key, settings),), outbound=False)
        self._permits: dict[tuple[str, bool], Permit] = {}

    def tool(self, name: str) -> Permit | None:
        """The most specific name or glob decides alone."""
        if (pattern := self.tools.best(name)) is None:
            return None
        route = self._route
        return self._permit(pattern, route.has_outbound and "outbound" in route.labels("tools/call", name))

    def _permit(self, pattern: str, outbound: bool) -> Permit:
        if (pattern, outbound) not in self._permits:
            grant = (f"{self.key}.tools.{pattern}", self.settings.tools[pattern])
            self._permits[pattern, outbound] = self._route.permit((*self.general.grants, grant), outbound)
        return self._permits[pattern, outbound]

    @cached_property
    def permits(self) -> list[Permit]:
        """Every permit that the grant can give."""
        kinds = (False, True) if self._route.has_outbound else (False,)
        return [
            self.general,
            *(self._permit(each, outbound) for each in self.tools.included for outbound in kinds),
        ]

    @cached_property
    def strictest(self) -> dict[str, Ruling]:
        return _strictest(permit.results.rulings for permit in self.permits)


class AgentPolicy:
    """One person's agent on one route. The first grant that is for them, and covers a thing, decides."""

    __slots__ = ("_principal", "grants")

    def __init__(self, principal: Principal, grants: list[AgentGrant]) -> None:
        self._principal, self.grants = principal, grants

    def authorize(self, method: str, target: str, params: Mapping[str, Any]) -> Permit:
        is_prompt = method == "completion/complete" and get(params, "ref", "type") == "ref/prompt"
        if method == "tools/call":
            permit = self._decide("tool", target)
        elif method == "prompts/get" or is_prompt:
            permit = self._decide("prompt", target)
        elif target and not method.startswith("tasks/"):
            permit = self._decide("resource", target)
        else:
            uris = method == "subscriptions/listen" and get(params, "notifications", "resourceSubscriptions")
            for uri in uris if isinstance(uris, list) else [uris] if uris else ():
                self._decide("resource", uri).check_scopes(self._principal)
            permit = self._decide("", "")
        permit.check_scopes(
            self._principal
        )  # a missing scope gets its challenge, and no later grant is tried
        return permit

    def find(self, noun: str, name: Any) -> Permit | None:
        """The terms for a tool, prompt or resource, or with no noun for anything else, scopes apart."""
        return next((each for each in self._covering(noun, name) if not each.unmet(self._principal)), None)

    def lists_template(self, template: Any) -> bool:
        return isinstance(template, str) and any(
            each.resources.covers_template(template) for each in self.held
        )

    @property
    def strictest(self) -> Clearance:
        """For a result that arrives without its call, and so could be any tool's."""
        return Clearance(
            _strictest(grant.strictest for grant in self.held), self.grants[0].general.results.key
        )

    @property
    def gets_stand_ins(self) -> bool:
        permits = [permit for grant in self.held for permit in grant.permits]
        return any(
            each.action in ("seal", "pseudonymize") for p in permits for each in p.results.rulings.values()
        )

    @property
    def held(self) -> list[AgentGrant]:
        """The grants that are for this person."""
        return [grant for grant in self.grants if not grant.general.unmet(self._principal)]

    def _covering(self, noun: str, name: Any) -> Iterator[Permit]:
        for grant in self.grants if isinstance(name, str) else ():
            if noun == "tool":
                yield from filter(None, [grant.tool(name)])
            elif not noun or name in (grant.prompts if noun == "prompt" else grant.resources):
                yield grant.general

    def _decide(self, noun: str, name: Any) -> Permit:
        unmet = None
        for permit in self._covering(noun, name):
            if not (refusal := permit.unmet(self._principal)):
                return permit
            unmet = unmet or refusal
        if unmet:
            raise replace(unmet)
        grant = (self.held or self.grants)[0]
        key, agent = f"{grant.key}.{noun}s", self._principal.agent
        reason = f"the agent {agent} may not use the {noun} {name}. To allow it, add it to {key}"
        if noun == "tool" and name in grant.tools.excluded:
            reason = f"the agent {agent} may not use the tool {name}, which {key} excludes"
        raise Refusal(f"{noun}.denied", reason, key=key, advice_on=str(name))


def _strictest(maps: Iterable[Mapping[str, Ruling]]) -> dict[str, Ruling]:
    strictest: dict[str, Ruling] = {}
    for rulings in maps:
        strictest |= {
            cls: r for cls, r in rulings.items() if r.strictness > strictest.get(cls, PASS).strictness
        }
    return strictest
