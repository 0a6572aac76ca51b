"""The terms on which one call may go ahead, and the checks of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gateway.identity.principal import Principal
from gateway.policy.actions import Clearance
from gateway.protocol.jsontext import get
from gateway.refusal import Refusal
from schemas.config.policy import Approval, Grant, RateLimit, ToolGrant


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
        needed = [(it, key) for key, it, when in self.approvals if not when or when.is_valid(arguments or {})]
        return max(needed, key=lambda each: bool(each[0].groups), default=None)

    def unmet(self, principal: Principal) -> Refusal | None:
        """Why the grant is not for this person, or None."""
        for key, grant in self.grants:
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
            if claim is None or type(argument) is not type(claim) or argument != claim:
                reason = f"the argument {name} must equal the caller's {'.'.join(path)} claim"
                raise Refusal("arguments.claim", reason, for_model=True, key=f"{key}.equals_claim.{name}")
        if grant.arguments_schema:
            for error in self._schema.iter_errors({} if arguments is None else arguments):
                place = ".".join(map(str, ["arguments", *error.instance_path]))
                reason = f"{place}: {error.message} ({key}.arguments_schema)"
                raise Refusal("arguments.schema", reason, for_model=True, key=f"{key}.arguments_schema")
