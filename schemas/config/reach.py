"""Which labelled tools one person can reach through one agent, across all routes."""

from collections.abc import Iterator, Set
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from schemas.config.policy import Agent, Requirements, keyed_grants
from schemas.config.routes import Route
from schemas.events import Label
from schemas.globs import Globs, Selection, is_glob, overlap

if TYPE_CHECKING:
    from schemas.config import Config

_DANGEROUS: tuple[tuple[Label, ...], ...] = (
    ("private", "untrusted", "outbound"),
    ("untrusted", "destructive"),
)


class Holder(NamedTuple):
    """Someone who uses an agent, as far as grants can tell people apart."""

    agent: str
    issuer: str
    groups: Set[str]
    roles: Set[str]

    def meets(self, require: Requirements) -> bool:
        return not require.unmet(self.issuer, self.groups, self.roles)


class Reached(NamedTuple):
    route: str
    tool: str
    key: str  # of the grant


class Containment(NamedTuple):
    key: str  # of a grant that calls for it
    why: str


def labels_by_tool(route: Route) -> Globs[list[Label]]:
    return Globs({name: tool.labels for name, tool in route.tools.items() if tool.labels is not None})


class Reach:
    def __init__(self, config: "Config") -> None:
        self._routes = {
            name: (route, Globs(route.agents), labels_by_tool(route)) for name, route in config.routes.items()
        }

    def grants(self, holder: Holder) -> Iterator[tuple[str, str, Agent]]:
        """Each grant that is for the holder, with its route and its key."""
        for name, (route, agents, _) in self._routes.items():
            if (pattern := agents.best(holder.agent)) is not None:
                for key, grant in keyed_grants(f"routes.{name}.agents.{pattern}", route.agents[pattern]):
                    if holder.meets(grant.require):
                        yield name, key, grant

    def labels(self, holder: Holder) -> dict[Label, Reached]:
        """Each label that the holder can reach, with one tool that carries it."""
        reached: dict[Label, Reached] = {}
        for route, key, grant in self.grants(holder):
            for label, tool in self._labelled(route, grant, holder):
                reached.setdefault(label, Reached(route, tool, key))
        return reached

    def why_contained(self, holder: Holder) -> Containment | None:
        grants, reached = list(self.grants(holder)), self.labels(holder)
        if any((grant.trifecta_waiver or "").strip() for _, _, grant in grants):
            return None
        for labels in _DANGEROUS:
            if all(label in reached for label in labels):
                tools = (f"{label} ({reached[label].route}/{reached[label].tool})" for label in labels)
                return Containment(reached[labels[-1]].key, f"its tools are {', '.join(tools)}")
        return next((Containment(key, "it opts in") for _, key, grant in grants if grant.contain), None)

    def contained(self, widest: bool = False) -> dict[Holder, Containment]:
        """With `widest`, also each agent's holder who is in every group and role at once."""
        routes = [route for route, _, _ in self._routes.values()]
        if not any(route.labels or route.tools or any(it.contain for it in route.grants) for route in routes):
            return {}
        holders = self.holders()
        if widest:
            groups = frozenset(name for holder in holders for name in holder.groups)
            roles = frozenset(name for holder in holders for name in holder.roles)
            holders += [Holder(*who, groups, roles) for who in dict.fromkeys(it[:2] for it in holders)]
        return {holder: why for holder in holders if (why := self.why_contained(holder))}

    def holders(self) -> list[Holder]:
        """For each agent key and each of its grants, someone with just enough groups and roles for it."""
        holders: dict[Holder, None] = {}
        for agent in dict.fromkeys(key for route, _, _ in self._routes.values() for key in route.agents):
            for route, agents, _ in self._routes.values():
                pattern = agents.best(agent)
                for _, grant in keyed_grants("", route.agents[pattern]) if pattern is not None else ():
                    for inner in (grant.require, *(tool.require for tool in grant.tools.values())):
                        holders |= dict.fromkeys(_just_enough(agent, grant.require, inner))
        return list(holders)

    def _labelled(self, name: str, grant: Agent, holder: Holder) -> Iterator[tuple[Label, str]]:
        route, _, labelled = self._routes[name]
        tools = Selection(grant.tools)
        for granted in tools.included:
            if granted in tools.excluded or not holder.meets(grant.tools[granted].require):
                continue
            covering = next((labels for _, labels in labelled.matches(granted)), route.labels or [])
            yield from ((label, granted) for label in covering)
            for pattern, tool in route.tools.items() if is_glob(granted) else ():
                # A more specific entry, with its own conditions, decides about the tools that it names.
                decided_here = tools.best(pattern) == granted or (is_glob(pattern) and pattern not in tools)
                if (
                    tool.labels
                    and overlap(granted, pattern)
                    and pattern not in tools.excluded
                    and decided_here
                ):
                    yield from ((label, pattern) for label in tool.labels)
        for granted in Selection([*grant.resources, *grant.prompts]).included:
            yield from ((label, granted) for label in route.labels or [] if label in ("private", "untrusted"))


def _just_enough(agent: str, outer: Requirements, inner: Requirements) -> Iterator[Holder]:
    choices = (inner.issuers or outer.issuers, outer.groups, inner.groups, outer.roles, inner.roles)
    for issuer, *held in product(*(each or [""] for each in choices)):
        yield Holder(agent, issuer, frozenset(held[:2]) - {""}, frozenset(held[2:]) - {""})
