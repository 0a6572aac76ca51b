"""Checks that span sections. Each raises a ValueError whose text starts with the key at fault."""

import difflib
import os
import pwd
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from schemas.classes import CLASSES, GROUPS, IDENTIFIERS, MEDIA, NARROWER
from schemas.config.policy import BUILT_IN_PROFILES, Grant, keyed_grants
from schemas.config.reach import Reach
from schemas.config.routes import MAX_NAME_CHARACTERS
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


def endpoints(config: "Config") -> None:
    for name, endpoint in config.endpoints.items():
        key, names = f"endpoints.{name}", dict[str, str]()
        if name in config.routes:
            raise ValueError(f"{key}: a route has this name, and so this URL; choose another")
        if len(set(endpoint.routes)) < len(endpoint.routes):
            raise ValueError(f"{key}.routes: names a route twice")
        for route in endpoint.routes:
            if route not in config.routes:
                raise ValueError(f"{key}.routes.{route}: {_unknown('route', route, set(config.routes))}")
            for tool in (
                f"{route}_{tool}" for tool in config.routes[route].granted_tools if not is_glob(tool)
            ):
                if len(tool) > MAX_NAME_CHARACTERS:
                    problem = f"has over {MAX_NAME_CHARACTERS} characters, which clients refuse"
                    raise ValueError(f"{key}.routes.{route}: {tool} {problem}; shorten the route's name")
                if names.setdefault(tool, route) != route:
                    raise ValueError(
                        f"{key}.routes.{route}: {tool} is also a tool of {names[tool]}; rename a route"
                    )


def children_are_kept_out(config: "Config", folder: Path | None) -> None:
    """A child under our own user can read whatever we can, so it is not pointed at what is ours."""
    guarded = {"configuration": folder, "data": config.data_dir, "keys": config.keys_dir}
    for name, route in config.routes.items():
        if isinstance(program := route.upstream, str) or _is_another_user(program.user):
            continue
        for index, argument in enumerate(program.command[1:], 1):
            for text in filter(None, {argument, argument.partition("=")[2]}):
                given = Path(os.path.realpath(program.cwd / os.path.expanduser(text)))  # noqa: PTH111
                for what, path in guarded.items():
                    if not path or not (ours := path.resolve()).is_relative_to(given):
                        continue
                    raise ValueError(
                        f"routes.{name}.upstream.command.{index}: this directory holds the {what} of "
                        f"Customs ({ours}), which the server could read. Keep Customs in a folder "
                        "outside this one, or run the server as another `user`"
                    )


def _is_another_user(name: str | None) -> bool:
    try:
        return name is not None and pwd.getpwnam(name).pw_uid not in (0, os.getuid())
    except KeyError:
        return True  # there is no such user here, so the child cannot start


def distinct_audiences(config: "Config") -> None:
    owners = {config.resource_uri(name): name for name in config.doors}
    for name, door in config.doors.items():
        for audience in door.audiences:
            if (owner := owners.setdefault(audience, name)) != name:
                kind, others = ("route" if each in config.routes else "endpoint" for each in (name, owner))
                raise ValueError(
                    f"{kind}s.{name}.audiences: {audience} is also an audience of {others} {owner}. "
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
