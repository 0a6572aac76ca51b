"""Drafts the narrowest grants that cover the calls that were forwarded."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML

from gateway.policy.grants import RoutePolicy
from gateway.refusal import Refusal
from infra.store import Row
from schemas.classes import DEFAULT_ACTIONS
from schemas.config import Config
from schemas.config.policy import Agent
from schemas.globs import Globs, is_glob

USED = """
SELECT route, agent, method, target,
    groupUniqArrayArray(argument_classes) AS arguments, groupUniqArrayArray(result_classes) AS results
FROM calls
WHERE outcome != 'not_forwarded' AND time >= {since:DateTime64(6, 'UTC')}
GROUP BY ALL ORDER BY ALL
"""
_SECTIONS = {"prompts/get": "prompts", "resources/read": "resources", "resources/subscribe": "resources"}


def suggest(config: Config, used: Iterable[Row]) -> str:
    """Never wider than the present policy: its conditions and stricter actions stay."""
    routes: dict[str, Any] = {}
    policies = {name: RoutePolicy(config, name) for name in config.routes}
    for row in used:
        with suppress(Refusal, KeyError):
            present = config.routes[row["route"]].agents[row["agent"]]
            agents = routes.setdefault(row["route"], {"agents": {}})["agents"]
            kept = present.model_dump(exclude_defaults=True, exclude={"tools", "resources", "prompts"})
            _cover(
                agents.setdefault(row["agent"], _without_passes(kept)), row, present, policies[row["route"]]
            )
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.dump({"routes": routes}, text)
    return text.getvalue()


def _cover(agent: dict[str, Any], row: Row, present: Agent, policy: RoutePolicy) -> None:
    target, granted = row["target"], policy.agent(row["agent"])
    if row["method"] == "tools/call" and (permit := granted.tool(target)):
        grant = _without_passes(permit.grants[-1][1].model_dump(exclude_defaults=True))
        grant = agent.setdefault("tools", {}).setdefault(_name(target, present.tools), grant)
    elif (section := _SECTIONS.get(row["method"])) and target in Globs.of(getattr(present, section)):
        agent[section] = sorted({*agent.get(section, ()), _name(target, getattr(present, section))})
        grant, permit = agent, granted.general
    else:
        return
    for direction in DEFAULT_ACTIONS:
        for cls in sorted(row[direction]):
            if (ruling := getattr(permit, direction).ruling(cls)).key and ruling.action == "pass":
                grant.setdefault(direction, {})[cls] = "pass"


def _name(target: str, granted: Iterable[str]) -> str:
    """A caller chose this text. If it is masked, or acts as a glob or a variable, the old grant stays."""
    unsafe = is_glob(target) or "${" in target or "[CUSTOMS-" in target
    return (Globs.of(granted).best(target) or target) if unsafe else target


def _without_passes(grant: dict[str, Any]) -> dict[str, Any]:
    for direction in DEFAULT_ACTIONS:
        if actions := {cls: action for cls, action in grant.pop(direction, {}).items() if action != "pass"}:
            grant[direction] = actions
    return grant
