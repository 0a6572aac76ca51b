"""What the policy says about holding a call: whose agent is contained, and what a grant asks."""

import hmac
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from gateway.approvals import destinations
from gateway.approvals.destinations import Destination, Listed
from gateway.identity.principal import Principal
from gateway.protocol.jsontext import get
from schemas.config import Config
from schemas.config.policy import Approval
from schemas.config.reach import Holder, Reach

if TYPE_CHECKING:
    from gateway.policy.grants import RoutePolicy
    from gateway.policy.snapshot import ServedRoute

MAX_HOLDERS: Final = 10_000
DESTROYS: Final = "it destroys something"
SENDS: Final = "it sends to a destination that is not known"
SENDS_ANYWHERE: Final = "it sends outside, and the policy does not say where"

_CARRIES: Final = ("arguments", "argument", "context")  # what a prompt or a completion is given


class Risk(NamedTuple):
    """Why a call is held if its agent is marked, unless all of `unlisted` turn out to be known."""

    why: str
    unlisted: tuple[Destination, ...] = ()
    is_certain: bool = False  # no destination could clear it


class Holds:
    def __init__(self, config: Config, fingerprint_key: bytes = b"") -> None:
        self._reach, self._key = Reach(config), fingerprint_key
        self._listed = Listed(config.known_destinations)
        self._contained: dict[tuple[Any, ...], bool] = {}  # read on every call, so not an LRU cache
        self.contains_someone = bool(self._reach.contained(widest=True))
        self.learns = any(
            tool.destinations for route in config.routes.values() for tool in route.tools.values()
        )

    def is_contained(self, principal: Principal) -> bool:
        if not self.contains_someone:
            return False
        holder = (principal.agent, principal.issuer, principal.groups, principal.roles)
        if (known := self._contained.get(holder)) is None:
            if len(self._contained) >= MAX_HOLDERS:
                self._contained.clear()
            known = self._contained[holder] = bool(self._reach.why_contained(Holder(*holder)))
        return known

    def risk(self, policy: "RoutePolicy", tool: str, arguments: Any, schema: Any = None) -> Risk | None:
        """What could make the call dangerous, or None. `schema` is the tool's own, if that is known."""
        labels, unlisted = policy.labels("tools/call", tool), tuple[Destination, ...]()
        if "outbound" in labels:
            if not (declared := policy.destinations(tool)):
                return Risk(SENDS_ANYWHERE, is_certain=True)
            unlisted = tuple(
                it for it in destinations.of_call(arguments, declared, schema) if it not in self._listed
            )
        if "destructive" in labels:
            return Risk(DESTROYS, is_certain=True)
        return Risk(SENDS, unlisted) if unlisted else None

    def risk_beside_tools(self, route: "ServedRoute", method: str, params: Any) -> Risk | None:
        """The same for a read, a prompt and the like, on a route where anything reaches outside."""
        if labels_anywhere(route).isdisjoint(("outbound", "untrusted")):
            return None
        watched = get(params, "notifications", "resourceSubscriptions") or []
        uris = [params["uri"]] if "uri" in params else []
        uris += watched if isinstance(watched, list) else [watched]
        is_own = method in route.settings.methods
        data = [it for key, it in params.items() if it and (key in _CARRIES or (is_own and key != "_meta"))]
        found = destinations.of_request(uris, data)
        if (
            not found and (uris or data) and "outbound" in (route.settings.labels or ())
        ):  # all of the server is
            return Risk(SENDS_ANYWHERE, is_certain=True)
        unlisted = tuple(it for it in found if it not in self._listed)
        return Risk(SENDS, unlisted) if unlisted else None

    def fingerprint(self, principal: Principal, text: str) -> str:
        owned = f"{principal.owner}\n{text}".encode(errors="replace")
        return hmac.digest(self._key, owned, "sha256").hex()[:32]


def labels_anywhere(route: "ServedRoute") -> set[str]:
    """The route's own, and those of each of its tools."""
    labels = [route.settings.labels, *(tool.labels for tool in route.settings.tools.values())]
    return {label for each in labels for label in each or ()}


def needs(approval: Approval) -> str:
    """Who decides, in words."""
    return f"someone else from the group {' or '.join(approval.groups)}" if approval.groups else "the person"
