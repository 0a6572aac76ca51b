"""Drafts the narrowest grants that cover the calls that were forwarded."""

import io
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML

from gateway.identity.principal import Principal
from gateway.policy.grants import AgentGrant, RoutePolicy
from gateway.refusal import Refusal
from infra.store import Row
from schemas.classes import DEFAULT_ACTIONS
from schemas.config import Config
from schemas.config.policy import Agent
from schemas.globs import Globs, Selection, is_glob, overlap

USED = """
SELECT route, agent, method, target,
    groupUniqArrayArray(argument_classes) AS arguments, groupUniqArrayArray(result_classes) AS results
FROM calls
WHERE outcome != 'not_forwarded' AND time >= {since:DateTime64(6, 'UTC')}
GROUP BY ALL ORDER BY ALL
"""
_LISTS = {"tools", "resources", "prompts"}
_SECTIONS = {"prompts/get": "prompts", "resources/read": "resources", "resources/subscribe": "resources"}


def suggest(config: Config, used: Iterable[Row]) -> str:
    """Never wider than the present policy: its keys, conditions, exclusions and stricter actions stay.

    In a list, each grant keeps what it covers of all that was used, since that may have been its person's.
    """
    routes: dict[str, Any] = {}
    policies = {name: RoutePolicy(config, name) for name in config.routes}
    for row in used:
        with suppress(Refusal, KeyError):
            grants = policies[row["route"]].agent(Principal("", "", row["agent"])).grants
            present = config.routes[row["route"]].agents
            key = Globs(present).best(row["agent"]) or ""
            agents = routes.setdefault(row["route"], {"agents": {}})["agents"]
            drafts = [_bare(grant.settings) for grant in grants]
            drafts = agents.setdefault(key, drafts if isinstance(present[key], list) else drafts[0])
            pairs = list(zip(drafts if isinstance(drafts, list) else [drafts], grants, strict=True))
            for draft, grant in pairs:
                _cover(draft, row, grant)
            _keep_exceptions(pairs)
    for name, route in routes.items():
        # Without its own key, an agent that was not used would fall to a glob, and might gain.
        if globs := [key for key in route["agents"] if is_glob(key)]:
            unused = (key for key in config.routes[name].agents if key not in route["agents"])
            route["agents"] |= {key: {} for key in unused if any(overlap(key, glob) for glob in globs)}
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.dump({"routes": routes}, text)
    return text.getvalue()


def _keep_exceptions(pairs: list[tuple[dict[str, Any], AgentGrant]]) -> None:
    """Where a glob of tools stays, so do the entries on other terms, whose tools would else fall to it."""
    globs = [(grant, name) for draft, grant in pairs for name in draft.get("tools", ()) if is_glob(name)]
    for holder, glob in globs:  # which grows as it is read
        for draft, grant in pairs if not glob.startswith("!") else ():
            for name in grant.tools.included:
                is_exception = overlap(name, glob) and _terms(grant, name) != _terms(holder, glob)
                if is_exception and name not in draft.get("tools", ()):
                    kept = [name, *(f"!{each}" for each in grant.tools.excluded)]
                    draft.setdefault("tools", {}).update({each: _entry(grant, each) for each in kept})
                    globs += [(grant, name)] if is_glob(name) else []


def _terms(grant: AgentGrant, name: str) -> tuple[Any, ...]:
    return grant.settings.model_dump(exclude={"require", *_LISTS}), grant.settings.tools[name]


def _entry(grant: AgentGrant, name: str) -> dict[str, Any]:
    return _without_passes(grant.settings.tools[name].model_dump(exclude_defaults=True))


def _bare(grant: Agent) -> dict[str, Any]:
    return _without_passes(grant.model_dump(exclude_defaults=True, exclude=_LISTS))


def _cover(draft: dict[str, Any], row: Row, grant: AgentGrant) -> None:
    target, section = row["target"], _SECTIONS.get(row["method"], "")
    if row["method"] == "tools/call" and (permit := grant.tool(target)):
        names = _names(target, grant.settings.tools)
        tools = draft.setdefault("tools", {})
        tools |= {exclusion: {} for exclusion in names[1:]}
        draft = tools.setdefault(
            names[0], _without_passes(permit.grants[-1][1].model_dump(exclude_defaults=True))
        )
    elif section and target in getattr(grant, section):
        draft[section] = sorted({*draft.get(section, ()), *_names(target, getattr(grant.settings, section))})
        permit = grant.general
    else:
        return
    permit = permit.observed or permit
    for direction in DEFAULT_ACTIONS:
        for cls in sorted(row[direction]):
            ruling = getattr(permit, direction).ruling(cls)
            if ruling.action == "pass" and ruling.key.startswith(grant.key):
                draft.setdefault(direction, {})[cls] = "pass"


def _names(target: str, granted: Collection[str]) -> list[str]:
    """A caller chose this text. If it is masked, or could act as more than a name, the old glob stays."""
    if not (is_glob(target) or target.startswith("!") or "${" in target or "[CUSTOMS-" in target):
        return [target]
    return [Selection(granted).best(target) or target, *(name for name in granted if name.startswith("!"))]


def _without_passes(grant: dict[str, Any]) -> dict[str, Any]:
    for direction in DEFAULT_ACTIONS:
        if actions := {cls: action for cls, action in grant.pop(direction, {}).items() if action != "pass"}:
            grant[direction] = actions
    return grant
