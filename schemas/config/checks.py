"""Checks that span sections. Each raises a ValueError whose text starts with the key at fault."""

import difflib
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

from schemas.classes import CLASSES, GROUPS, MEDIA
from schemas.config.policy import Agent, Grant
from schemas.config.routes import Route
from schemas.events import Label
from schemas.globs import Globs, is_glob, overlap

if TYPE_CHECKING:
    from schemas.config import Config


def _grants(config: "Config") -> Iterator[tuple[str, Grant]]:
    for name, route in config.routes.items():
        for section, agents in (("agents", route.agents), ("shadow", route.shadow or {})):
            for agent_id, agent in agents.items():
                key = f"routes.{name}.{section}.{agent_id}"
                yield key, agent
                yield from ((f"{key}.tools.{tool}", grant) for tool, grant in agent.tools.items())


def class_names(config: "Config") -> None:
    for name in config.classes.keys() & {*CLASSES, *GROUPS, MEDIA}:
        raise ValueError(f"classes.{name}: this name is built in; choose another")
    known = {*CLASSES, *GROUPS, *config.classes}
    for key, grant in _grants(config):
        for direction, actions in (("arguments", grant.arguments), ("results", grant.results)):
            for name in actions.keys() - known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the classes are {', '.join(sorted(known))}"
                raise ValueError(f"{key}.{direction}.{name}: unknown class; {hint}")


def distinct_audiences(config: "Config") -> None:
    owners = {config.resource_uri(name): name for name in config.routes}
    for name, route in config.routes.items():
        for audience in route.audiences:
            if (owner := owners.setdefault(audience, name)) != name:
                raise ValueError(
                    f"routes.{name}.audiences: {audience} is also an audience of route {owner}. "
                    "A token belongs to one server, so give each route its own"
                )


def distinct_issuers(config: "Config") -> None:
    if len({issuer.issuer for issuer in config.issuers}) < len(config.issuers):
        raise ValueError("issuers: the same issuer is listed twice")
    if sum(issuer.introspection is not None for issuer in config.issuers) > 1:
        raise ValueError("issuers: only one may have introspection, since an opaque token names no issuer")


def has_rate_limits(config: "Config") -> bool:
    return any(grant.rate_limits for _, grant in _grants(config))


def state_is_shared(config: "Config") -> None:
    """With Kafka there may be several machines, and each would have a SQLite file of its own."""
    if not config.kafka or config.state:
        return
    needs = [
        (f"routes.{name}.credential", "connections") for name, it in config.routes.items() if it.connects
    ]
    for key, feature in needs:
        raise ValueError(
            f"{key}: with `kafka`, {feature} need `state.url`, a PostgreSQL that all replicas share"
        )


def labels_by_tool(route: Route) -> Globs[list[Label]]:
    return Globs({name: tool.labels for name, tool in route.tools.items() if tool.labels is not None})


def _reachable_labels(route: Route, agent: Agent) -> Iterator[tuple[Label, str]]:
    """Each label that the agent's grants can reach on this route, with a tool that carries it."""
    labelled = labels_by_tool(route)
    for granted in agent.tools:
        covering = next((labels for _, labels in labelled.matches(granted)), route.labels or [])
        yield from ((label, granted) for label in covering)
        if is_glob(granted):
            for name, tool in route.tools.items():
                if tool.labels and overlap(granted, name):
                    yield from ((label, name) for label in tool.labels)
    for granted in (*agent.resources, *agent.prompts):
        yield from ((label, granted) for label in route.labels or [] if label != "outbound")


def no_lethal_trifecta(config: "Config") -> None:
    reached: dict[str, dict[Label, str]] = {}
    waived = set()
    for name, route in config.routes.items():
        for agent_id, agent in route.agents.items():
            if agent.trifecta_waiver and agent.trifecta_waiver.strip():
                waived.add(agent_id)
            for label, tool in _reachable_labels(route, agent):
                reached.setdefault(agent_id, {}).setdefault(label, f"{name}/{tool}")
    for agent_id, tools in reached.items():
        if len(tools) == len(get_args(Label)) and agent_id not in waived:
            raise ValueError(
                f"routes.{tools['outbound'].partition('/')[0]}.agents.{agent_id}: this agent can read "
                f"private data ({tools['private']}), read untrusted content ({tools['untrusted']}) and send "
                f"outside ({tools['outbound']}), so an injected instruction could leak data. "
                "Take one away, or give the agent a trifecta_waiver that says why it needs all three"
            )
