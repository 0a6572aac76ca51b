"""Reads a verified token's claims as a person and an agent.

`sub` alone never proves a person: every vendor fills it for machines too. So each preset gives one of three
answers, and only `person` is let in.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from gateway.protocol.jsontext import get
from schemas.config.identity import Claims, Issuer, Preset
from schemas.config.policy import Machine

SubjectType = Literal["person", "machine", "unknown"]
ClaimSet = dict[str, Any]

MAX_ACTORS = 10


@dataclass(frozen=True)
class Principal:
    issuer: str
    person: str  # empty unless `kind` is "person", or it is `unattended`
    agent: str
    kind: SubjectType = "person"
    why: str = ""  # what in the token decided `kind`
    name: str = ""
    actors: tuple[str, ...] = ()
    scopes: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    roles: frozenset[str] = frozenset()
    claims: ClaimSet = field(default_factory=dict, repr=False)
    unattended: bool = False  # one of `machines`: `person` is who answers for it, and is not present
    short_scopes: bool = False  # its issuer leaves the API's URI off the front of each scope

    def lacks(self, scopes: frozenset[str]) -> frozenset[str]:
        """Those of the scopes that the token does not hold, in either spelling."""
        missing = scopes - self.scopes
        if missing and self.short_scopes:
            return frozenset(scope for scope in missing if scope.rpartition("/")[2] not in self.scopes)
        return missing

    @cached_property
    def owner(self) -> str:
        """Whose things are whose: the person, distinct from anyone with that id elsewhere; or the machine."""
        return f"machine {self.issuer} {self.agent}" if self.unattended else f"{self.issuer} {self.person}"

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Who this is, as every event says it."""
        who = {"person": self.person, "issuer": self.issuer, "agent": self.agent}
        return {**who, "unattended": True} if self.unattended else who

    @cached_property
    def entitlements(self) -> dict[str, list[str]]:
        held = {"scopes": self.scopes, "groups": self.groups, "roles": self.roles}
        return {name: sorted(values) for name, values in held.items() if values}


def _text(value: Any) -> str:
    """A lone surrogate, which JSON allows and UTF-8 does not, is spelt out."""
    return str(value).encode(errors="backslashreplace").decode() if type(value) in (str, int) else ""


def _first(claims: ClaimSet, *names: str) -> str:
    return next(filter(None, (_text(claims.get(name)) for name in names)), "")


def _listed(value: Any) -> frozenset[str]:
    return frozenset(filter(None, map(_text, value if isinstance(value, list) else [value])))


def _words(value: Any) -> frozenset[str]:
    return frozenset(word for text in _listed(value) for word in text.split())


def _generic(claims: ClaimSet) -> tuple[SubjectType, str]:
    return "person", "its subject is neither its client nor its agent"


def _keycloak(claims: ClaimSet) -> tuple[SubjectType, str]:
    username = _first(claims, "preferred_username")
    if username.startswith("service-account-") or "client_id" in claims or "clientId" in claims:
        return "machine", "it belongs to a service account"
    if claims.get("typ", "Bearer") != "Bearer":
        return "unknown", "it is not an access token"
    if not username:
        return "unknown", "it has no preferred_username to tell a person from a service account"
    return "person", "it has a user's name and no service account's marker"


def _entra(claims: ClaimSet) -> tuple[SubjectType, str]:
    if claims.get("idtyp") == "app":
        return "machine", "its idtyp is app"
    if _words(claims.get("xms_sub_fct")) & {"11", "13"}:
        return "machine", "its xms_sub_fct says that the subject is an agent, or an agent's own account"
    if not _words(claims.get("scp")) - {"/"}:
        return "machine" if "roles" in claims else "unknown", "it has no delegated scope in scp"
    return "person", "it has delegated scopes, and its subject is no agent"


def _okta(claims: ClaimSet) -> tuple[SubjectType, str]:
    if claims.get("sub_profile", "user") != "user":
        return "machine", "its sub_profile is not user"
    return ("person", "it has a uid") if "uid" in claims else ("machine", "it has no uid")


def _auth0(claims: ClaimSet) -> tuple[SubjectType, str]:
    if claims.get("sub_profile", "user") != "user":
        return "machine", "its sub_profile is not user"
    if _first(claims, "sub").endswith("@clients") or claims.get("gty") == "client-credentials":
        return "machine", "it was issued to a client for itself"
    if "sub_profile" in claims or "|" in _first(claims, "sub"):
        return "person", "its subject is a user of a connection"
    return "unknown", "its subject names no connection, and it has no sub_profile"


class _Vendor(NamedTuple):
    judge: Callable[[ClaimSet], tuple[SubjectType, str]]
    person: tuple[str, ...]  # joined by "/"
    client: tuple[str, ...]  # the first that is present
    roles: tuple[str, ...] = ("roles",)


_VENDORS: Mapping[Preset, _Vendor] = {
    "generic": _Vendor(_generic, ("sub",), ("client_id", "azp")),
    "keycloak": _Vendor(_keycloak, ("sub",), ("azp",), ("realm_access", "roles")),
    "entra": _Vendor(_entra, ("tid", "oid"), ("azp", "appid")),
    "okta": _Vendor(_okta, ("uid",), ("cid", "client_id")),
    "auth0": _Vendor(_auth0, ("sub",), ("azp", "client_id"), ("permissions",)),
}


def _actors(claims: ClaimSet) -> list[str]:
    """RFC 8693, section 4.1: the current actor is outermost."""
    actors: list[str] = []
    while len(actors) < MAX_ACTORS and (actor := _text(get(claims, "act", "sub"))):
        actors.append(actor)
        claims = claims["act"]
    return actors


def _client_roles(claims: ClaimSet) -> frozenset[str]:
    """Keycloak's roles of each client, as `client:role`."""
    access = claims.get("resource_access")
    clients = access if isinstance(access, dict) else {}
    return frozenset(
        f"{client}:{role}" for client in clients for role in _listed(get(access, client, "roles"))
    )


def person_in(claims: ClaimSet, preset: Preset, paths: Claims) -> str:
    """The subject's stable id, or nothing."""
    if paths.person:
        return _text(get(claims, *paths.person))
    parts = [_first(claims, name) for name in _VENDORS[preset].person]
    return "/".join(parts) if all(parts) else ""


def resolve(claims: ClaimSet, issuer: str, preset: Preset, paths: Claims) -> Principal:
    vendor, actors = _VENDORS[preset], _actors(claims)

    def read(path: list[str] | None, usual: Any) -> Any:
        return get(claims, *path) if path else usual

    person = person_in(claims, preset, paths)
    agent = _text(read(paths.agent, actors[0] if actors else _first(claims, *vendor.client)))
    kind, why = vendor.judge(claims)
    if kind == "person" and not person.strip():
        kind, why = "unknown", f"it has no {'.'.join(paths.person or []) or ' and '.join(vendor.person)}"
    elif kind == "person" and person in (agent, *actors, *(_first(claims, name) for name in vendor.client)):
        kind, why = "machine", "its subject is its own client or agent"
    client_roles = _client_roles(claims) if preset == "keycloak" and not paths.roles else frozenset()
    return Principal(
        issuer=issuer,
        person=person if kind == "person" else "",
        agent=agent,
        kind=kind,
        why=why,
        name=_text(read(paths.name, _first(claims, "preferred_username", "unique_name", "name"))),
        actors=tuple(actors[1:]),
        scopes=_words(read(paths.scopes, claims.get("scope", claims.get("scp")))),
        groups=_listed(read(paths.groups, claims.get("groups"))),
        roles=_listed(read(paths.roles, get(claims, *vendor.roles))) | client_roles,
        claims=claims,
    )


def with_implied_scopes(principal: Principal, issuer: Issuer) -> Principal:
    """The principal, holding every scope that one of its own implies, in however many steps."""
    scopes, implied = principal.scopes, issuer.implied_scopes
    while more := {narrow for broad in scopes for narrow in implied.get(broad, ())} - scopes:
        scopes |= more
    return replace(principal, scopes=scopes, short_scopes=issuer.preset == "entra")


def as_machine(principal: Principal, machines: Mapping[str, Machine]) -> Principal:
    """Gives a token with no person the one who answers for it, if its agent is one of `machines`."""
    machine = machines.get(principal.agent)
    has_no_person = principal.kind == "machine" or (not principal.person and "sub" not in principal.claims)
    if not (machine and has_no_person and machine.issuer in (None, principal.issuer)):
        return principal
    return replace(principal, person=machine.answers_to, name="", unattended=True)
