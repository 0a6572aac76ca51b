"""How a call ends early."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Final

from schemas.events import Decision, Outcome

if TYPE_CHECKING:
    from gateway.inspection.inspector import Inspection

PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
METHOD_NOT_FOUND: Final = -32601
INVALID_PARAMS: Final = -32602
INTERNAL_ERROR: Final = -32603
HEADER_MISMATCH: Final = -32020
UNSUPPORTED_VERSION: Final = -32022

# MCP defines no code for these, and asks that an application's own lie outside -32768..-32000.
DENIED: Final = -31001
UPSTREAM_FAILED: Final = -31002
UNAVAILABLE: Final = -31003


@dataclass(eq=False)
class Refusal(Exception):
    """Why a call ends, and how to answer it. It is never changed; `dataclasses.replace` makes a variant."""

    rule: str  # a stable name for the cause
    reason: str = field(repr=False)  # may quote traffic, and is masked before it leaves
    _: KW_ONLY
    status: int = 200
    code: int = DENIED
    data: Mapping[str, Any] | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict)
    for_model: bool = False  # answer a tool call with an `isError` result, which clients show to the model
    key: str = ""  # the configuration key that decided
    advice_on: str | None = None  # set if the reason is our own advice: the only text of traffic in it
    attachment: str = ""  # masked already; follows the reason in the answer, and is not recorded with it
    decision: Decision = "block"
    outcome: Outcome = "cancelled"  # what the server did, if the call reached it
    withheld: "Inspection | None" = field(default=None, repr=False)  # the message that was kept back


class UpstreamFault(Refusal):
    """A refusal for which the server is at fault."""


def upstream_fault(outcome: Outcome, reason: str, *, rule: str = "", status: int = 502) -> UpstreamFault:
    """It counts as a block only if what the server sent is withheld."""
    return UpstreamFault(
        rule or f"upstream.{outcome}",
        reason,
        status=status,
        code=UPSTREAM_FAILED,
        decision="block" if outcome == "invalid" else "pass",
        outcome=outcome,
    )


def too_slow(timeout: str) -> UpstreamFault:
    return upstream_fault("timeout", f"the upstream did not answer in time (timeouts.{timeout})", status=504)


def bad_request(rule: str, reason: str, code: int = INVALID_REQUEST) -> Refusal:
    return Refusal(rule, reason, status=400, code=code)


def unavailable(rule: str, reason: str, retry_seconds: int = 5) -> Refusal:
    return Refusal(rule, reason, status=503, code=UNAVAILABLE, headers={"Retry-After": str(retry_seconds)})


def unrecordable() -> Refusal:
    return unavailable("audit.unavailable", "the call cannot be recorded at the moment; /readyz says why")


def over_limit(name: str, limit: float, what: str, status: int) -> Refusal:
    """The status says who is at fault: 502 the server, 503 the load, and any other the caller."""
    rule, reason = f"limit.{name}", f"{what} is over the limit of {limit} (limits.{name})"
    if status == 502:
        return upstream_fault("invalid", reason, rule=rule)
    if status == 503:
        return unavailable(rule, reason, retry_seconds=1)
    return Refusal(rule, reason, status=status, code=INVALID_REQUEST)
