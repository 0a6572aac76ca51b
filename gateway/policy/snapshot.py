"""Everything that one configuration decides, worked out once. A reload swaps it whole."""

import hashlib
from dataclasses import dataclass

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


class Snapshot:
    def __init__(self, config: Config, keys: Keys) -> None:
        self.config, self.limits = config, config.limits
        self.text = policy_text(config)
        self.version = policy_version(self.text)
        self.inspector = Inspector(config, keys.ring("fingerprint")[0])
        self.sealer = Sealer(keys.ring("seal"))
        self.holds = Holds(config, keys.ring("fingerprint")[-1])  # the oldest key outlasts rotations
        self.routes = {name: self._route(name, settings) for name, settings in config.routes.items()}
        self.audiences = frozenset().union(*(route.audiences for route in self.routes.values()))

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
        )


def audiences_of(config: Config, route: str) -> frozenset[str]:
    return frozenset(map(fold_audience, [config.resource_uri(route), *config.routes[route].audiences]))


def policy_text(config: Config) -> bytes:
    """All that bears on a decision, as JSON that is also a configuration. No secret or path is in it."""
    policy = config.model_dump(
        mode="json",
        include={
            "issuers",
            "development_tokens",
            "routes",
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
            "routes": {"__all__": {"credential", "tls"}},
        },
        exclude_defaults=True,
    )
    for route in policy.get("routes", {}).values():
        route["upstream"] = route["upstream"].partition("?")[0]
    return orjson.dumps(policy)


def policy_version(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
