"""Everything that one configuration decides, worked out once. A reload swaps it whole."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from gateway.approvals.holds import Holds
from gateway.identity.verifier import fold_audience
from gateway.inspection.handles import DeclaredHandles
from gateway.inspection.inspector import Inspector
from gateway.inspection.sealing import Sealer
from gateway.policy.grants import RoutePolicy
from infra.keys import Keys
from schemas.config import Config
from schemas.config.routes import Route


@dataclass(frozen=True)
class ServedRoute:
    """One route's settings, with the policy and the detectors that apply to its calls."""

    name: str
    settings: Route
    uri: str
    audiences: frozenset[str]
    policy: RoutePolicy
    shadow: RoutePolicy | None
    handles: DeclaredHandles | None
    inspector: Inspector
    sealer: Sealer
    connects: bool  # each person uses their own account
    may_link: bool  # a call may have to wait for a person, even if its agent is not contained
    legacy: bool  # callers of the 2025 revisions are served
    endpoint: str = (
        ""  # the one that it is reached through, whose `uri`, `audiences` and `legacy` it then has
    )
    members: Mapping[str, "ServedRoute"] = field(default_factory=dict)  # of an endpoint, which has no `name`


class Snapshot:
    def __init__(self, config: Config, keys: Keys) -> None:
        self.config, self.limits = config, config.limits
        self.text = policy_text(config)
        self.version = policy_version(self.text)
        self.inspector = Inspector(config, keys.ring("fingerprint")[0])
        self.sealer = Sealer(keys.ring("seal"))
        self.holds = Holds(config, keys.ring("fingerprint")[-1])  # the oldest key outlasts rotations
        self.routes = {name: self._route(name, settings) for name, settings in config.routes.items()}
        self.doors = self.routes | {name: self._endpoint(name) for name in config.endpoints}
        self.audiences = frozenset().union(*(door.audiences for door in self.doors.values()))

    def find(self, endpoint: str, route: str) -> ServedRoute | None:
        """A route as it is reached through an endpoint, or with none by its own URL."""
        door = self.doors.get(endpoint)
        return door.members.get(route) if door else None if endpoint else self.routes.get(route)

    def _endpoint(self, name: str) -> ServedRoute:
        settings, uri = self.config.endpoints[name], self.config.resource_uri(name)
        own: dict[str, Any] = {
            "uri": uri,
            "audiences": audiences_of(self.config, name),
            "legacy": settings.legacy,
        }
        members = {route: replace(self.routes[route], endpoint=name, **own) for route in settings.routes}
        return replace(members[settings.routes[0]], name="", members=members)

    def _route(self, name: str, settings: Route) -> ServedRoute:
        grants = [each for grant in settings.grants for each in (grant, *grant.tools.values())]
        return ServedRoute(
            name,
            settings,
            self.config.resource_uri(name),
            audiences_of(self.config, name),
            RoutePolicy(self.config, name),
            None if settings.shadow is None else RoutePolicy(self.config, name, shadow=True),
            DeclaredHandles(settings.handles) if settings.handles else None,
            self.inspector,
            self.sealer,
            settings.connects,
            settings.connects or any(it.approval for it in grants),
            settings.legacy,
        )


def audiences_of(config: Config, route: str) -> frozenset[str]:
    return frozenset(map(fold_audience, [config.resource_uri(route), *config.doors[route].audiences]))


def policy_text(config: Config) -> bytes:
    """All that bears on a decision, as JSON that is also a configuration. No secret or path is in it."""
    policy = config.model_dump(
        mode="json",
        include={
            "issuers",
            "development_tokens",
            "routes",
            "endpoints",
            "machines",
            "known_destinations",
            "profiles",
            "masks",
            "classes",
            "limits",
            "allowed_origins",
        },
        exclude={
            "issuers": {"__all__": {"jwks_file", "tls", "introspection"}},
            "routes": {"__all__": {"credential", "tls", "headers", "scrub"}},
        },
        exclude_defaults=True,
    )
    for name, route in policy.get("routes", {}).items():
        address = config.routes[name].address
        route["upstream"] = address if isinstance(route["upstream"], str) else {"command": [address]}
    return orjson.dumps(policy)


def policy_version(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
