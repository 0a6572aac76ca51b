"""Checks that span sections. Each raises a ValueError whose text starts with the key at fault."""

import difflib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from schemas.classes import CLASSES, GROUPS, IDENTIFIERS, MEDIA, NARROWER
from schemas.config.policy import BUILT_IN_PROFILES, Grant, keyed_grants
from schemas.config.reach import Reach
from schemas.globs import is_glob

if TYPE_CHECKING:
    from schemas.config import Config


def _grants(config: "Config") -> Iterator[tuple[str, Grant]]:
    for name, route in config.routes.items():
        for section, agents in (("agents", route.agents), ("shadow", route.shadow or {})):
            for agent, grants in agents.items():
                for key, grant in keyed_grants(f"routes.{name}.{section}.{agent}", grants):
                    yield key, grant
                    yield from ((f"{key}.tools.{tool}", each) for tool, each in grant.tools.items())


def _action_maps(config: "Config") -> Iterator[tuple[str, Iterable[str]]]:
    """Each list or map of class names, with its key."""
    for key, grant in _grants(config):
        yield from ((f"{key}.arguments", grant.arguments), (f"{key}.results", grant.results))
    for name, profile in config.profiles.items():
        yield from ((f"profiles.{name}.{part}", names) for part, names in profile)


def _unknown(noun: str, name: str, known: set[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"unknown {noun}; " + (
        f"did you mean {close[0]}?" if close else f"choose from {', '.join(sorted(known))}"
    )


def class_names(config: "Config") -> None:
    for name in config.classes.keys() & {*CLASSES, *GROUPS, MEDIA} - {*IDENTIFIERS}:
        raise ValueError(f"classes.{name}: this name is built in; choose another")
    classes = {*CLASSES, *config.classes}
    known = {*classes, *GROUPS, *NARROWER}
    for key, names in _action_maps(config):
        for name in set(names) - known:
            raise ValueError(f"{key}.{name}: {_unknown('class', name, known)}")
    for name in config.masks.keys() - classes:
        raise ValueError(f"masks.{name}: {_unknown('class', name, classes)}")


def profiles(config: "Config") -> None:
    for name in config.profiles.keys() & BUILT_IN_PROFILES.keys():
        raise ValueError(f"profiles.{name}: this name is built in; choose another")
    known = {*BUILT_IN_PROFILES, *config.profiles}
    for name, route in config.routes.items():
        if route.profile and route.profile not in known:
            raise ValueError(f"routes.{name}.profile: {_unknown('profile', route.profile, known)}")
        if route.observe and route.shadow is not None:
            raise ValueError(
                f"routes.{name}.observe: it is recorded as a shadow is, so a route cannot have both"
            )


def patterns(config: "Config") -> None:
    """Refuses a `!` or a glob that would match nothing, though it reads as if it did."""
    for name, route in config.routes.items():
        for section in ("agents", "shadow", "tools"):
            for key in (key for key in getattr(route, section) or () if key.startswith("!")):
                raise ValueError(
                    f"routes.{name}.{section}.{key}: ! excludes only within a grant. Give this one a key of "
                    "its own, which decides before any glob"
                )
    for key, grant in _grants(config):
        for section in ("tools", "resources", "prompts"):
            for each in (each for each in getattr(grant, section, ()) if each[:2].strip() == "!"):
                raise ValueError(f"{key}.{section}.{each}: write the name straight after the !")
    for name in filter(is_glob, config.machines):
        raise ValueError(f"machines.{name}: this is no place for a glob; list each machine by its id")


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
    needs += [(f"{key}.approval", "approvals") for key, grant in _grants(config) if grant.approval]
    needs += [(it.key, "contained agents") for it in Reach(config).contained(widest=True).values()]
    for key, feature in needs:
        raise ValueError(
            f"{key}: with `kafka`, {feature} need `state.url`, a PostgreSQL that all replicas share"
        )
