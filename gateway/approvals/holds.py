"""What the policy says about holding a call: whose agent is contained, and what a grant asks."""

import hmac
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from gateway.approvals import destinations
from gateway.approvals.destinations import Destination, Listed
from gateway.identity.principal import Principal
from schemas.config import Config
from schemas.config.policy import Approval
from schemas.config.reach import Holder, Reach

if TYPE_CHECKING:
    from gateway.policy.grants import RoutePolicy

MAX_HOLDERS: Final = 10_000
DESTROYS: Final = "it destroys something"
SENDS: Final = "it sends to a destination that is not known"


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
                return Risk("it sends outside, and the policy does not say where", is_certain=True)
            unlisted = tuple(
                it for it in destinations.of_call(arguments, declared, schema) if it not in self._listed
            )
        if "destructive" in labels:
            return Risk(DESTROYS, is_certain=True)
        return Risk(SENDS, unlisted) if unlisted else None

    def fingerprint(self, principal: Principal, text: str) -> str:
        return hmac.digest(self._key, f"{principal.owner}\n{text}".encode(errors="replace"), "sha256").hex()[
            :32
        ]


def needs(approval: Approval) -> str:
    """Who decides, in words."""
    return f"someone else from the group {' or '.join(approval.groups)}" if approval.groups else "the person"
