"""The terms on which one call may go ahead, and the checks of them."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gateway.identity.principal import Principal
from gateway.policy.actions import Clearance
from gateway.protocol.jsontext import get
from gateway.refusal import Refusal
from schemas.config.policy import Approval, Grant, RateLimit, Requirements, ToolGrant


@dataclass(frozen=True)
class Permit:
    key: str
    arguments: Clearance
    results: Clearance
    grants: tuple[tuple[str, Grant], ...]  # the agent's, then the tool's, each under its key
    outbound: bool = False
    observed: "Permit | None" = None  # on a route that only observes: the actions that it would take

    @cached_property
    def rate_limits(self) -> list[tuple[str, RateLimit]]:
        return [(f"{key}.rate_limits", limit) for key, grant in self.grants for limit in grant.rate_limits]

    @cached_property
    def _scopes(self) -> frozenset[str]:
        return frozenset(scope for _, grant in self.grants for scope in grant.require.scopes)

    @cached_property
    def _conditional(self) -> list[tuple[str, Grant]]:
        return [(key, grant) for key, grant in self.grants if grant.require != Requirements()]

    @cached_property
    def _schema(self) -> Any:
        from schemas.validation import compile_schema

        return compile_schema(getattr(self.grants[-1][1], "arguments_schema", None) or {})

    @cached_property
    def approvals(self) -> list[tuple[str, Approval, Any]]:
        """Each with its key and the check of its `when`. The tool's comes first."""
        found = [
            (f"{key}.approval", grant.approval) for key, grant in reversed(self.grants) if grant.approval
        ]
        if not any(approval.when for _, approval in found):
            return [(*each, None) for each in found]
        from schemas.validation import compile_schema

        return [(key, approval, compile_schema(approval.when or {})) for key, approval in found]

    def approval(self, arguments: Any) -> tuple[Approval, str] | None:
        """The approval that these arguments need, and its key. A group's outranks the person's."""
        needed = [
            (it, key)
            for key, it, when in self.approvals
            if not when
            or _may_satisfy(when, arguments or {})
            or _respelt(_objects(arguments), _names_in(it.when))
        ]
        return max(needed, key=lambda each: bool(each[0].groups), default=None)

    def unmet(self, principal: Principal) -> Refusal | None:
        """Why the grant is not for this person, or None."""
        for key, grant in self._conditional:
            if missing := grant.require.unmet(principal.issuer, principal.groups, principal.roles):
                noun, wanted = missing
                reason = f"the person needs the {noun} {' or '.join(wanted)} ({key}.require)"
                return Refusal(f"{noun}.missing", reason, key=f"{key}.require.{noun}s")
        return None

    def check_scopes(self, principal: Principal) -> None:
        if missing := principal.lacks(self._scopes):
            key = next(key for key, grant in self.grants if missing & set(grant.require.scopes))
            reason = f"the token needs the scope {' '.join(sorted(missing))} ({key}.require)"
            challenge = {"error": "insufficient_scope", "scope": " ".join(sorted(self._scopes))}
            raise Refusal("scope.missing", reason, status=403, data=challenge, key=f"{key}.require.scopes")

    def check_arguments(self, arguments: Any, principal: Principal) -> None:
        key, grant = self.grants[-1]
        if not isinstance(grant, ToolGrant):
            return
        for name, path in grant.equals_claim.items():
            claim, argument = get(principal.claims, *path), get(arguments, name)
            if (
                claim is None
                or type(argument) is not type(claim)
                or argument != claim
                or _respelt([arguments], {name})
            ):
                reason = f"the argument {name} must equal the caller's {'.'.join(path)} claim"
                raise Refusal("arguments.claim", reason, for_model=True, key=f"{key}.equals_claim.{name}")
        if grant.arguments_schema:
            if isinstance(arguments, dict) and _respelt(
                [arguments], {*grant.arguments_schema.get("properties", ())}
            ):
                reason = f"an argument's name is in the wrong letter case ({key}.arguments_schema)"
                raise Refusal("arguments.schema", reason, for_model=True, key=f"{key}.arguments_schema")
            for error in self._schema.iter_errors({} if arguments is None else arguments):
                place = ".".join(map(str, ["arguments", *error.instance_path]))
                reason = f"{place}: {error.message} ({key}.arguments_schema)"
                raise Refusal("arguments.schema", reason, for_model=True, key=f"{key}.arguments_schema")


def _respelt(objects: Iterable[dict[str, Any]], names: Set[str]) -> bool:
    """Whether a key is one of the names in other letter case. Some servers would read it as that name."""
    folded = {name.casefold() for name in names}
    return any(key not in names and key.casefold() in folded for each in objects for key in each)


def _names_in(schema: Any) -> set[str]:
    lists = (each.get(keyword) for each in _objects(schema) for keyword in ("properties", "required"))
    return {
        name for names in lists if isinstance(names, dict | list) for name in names if isinstance(name, str)
    }


def _may_satisfy(when: Any, arguments: Any) -> bool:
    """Whether they do, or would at a server that converts a value of the wrong type, such as "600" to 600."""

    def is_mistyped(error: Any) -> bool:
        kind, wanted = error.kind.name, error.kind.value
        if kind in ("anyOf", "oneOf") and wanted:
            return any(all(map(is_mistyped, branch)) for branch in wanted)
        if kind in ("const", "enum"):
            types = map(type, wanted if kind == "enum" else [wanted])
            return type(error.instance) not in types and error.instance is not None
        return kind == "type" and error.instance is not None

    return all(map(is_mistyped, when.iter_errors(arguments)))


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(inner, dict | list):
            yield from _objects(inner)
