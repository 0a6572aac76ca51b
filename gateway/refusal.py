"""How a call ends early."""

from collections.abc import Mapping
from typing import Any, Final

from schemas.events import Decision, Outcome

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


class Refusal(Exception):
    """The caller is at fault, or the policy forbids the call.

    `rule` is a stable name for the cause. The reason may quote traffic, and is masked before it leaves.
    With `for_model`, a tool call is answered by an `isError` result, which clients show to the model.
    """

    decision: Decision = "block"
    outcome: Outcome | None = None
    attachment = ""  # masked already; follows the reason in the answer, and is not recorded with it

    def __init__(
        self,
        rule: str,
        reason: str,
        *,
        status: int = 200,
        code: int = DENIED,
        data: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        for_model: bool = False,
        key: str = "",
        advice_on: str | None = None,
    ) -> None:
        super().__init__(rule)
        self.rule = rule
        self.reason = reason
        self.status = status
        self.code = code
        self.data = data
        self.headers = headers or {}
        self.for_model = for_model
        self.key = key  # the configuration key that decided
        self.advice_on = advice_on  # set if the reason is our own advice: the only text of traffic in it


class UpstreamFault(Refusal):
    """The server is at fault. Only withholding what it sent counts as a block."""

    def __init__(self, outcome: Outcome, reason: str, *, rule: str = "", status: int = 502) -> None:
        super().__init__(rule or f"upstream.{outcome}", reason, status=status, code=UPSTREAM_FAILED)
        self.outcome = outcome
        self.decision = "block" if outcome == "invalid" else "pass"


def bad_request(rule: str, reason: str, code: int = INVALID_REQUEST) -> Refusal:
    return Refusal(rule, reason, status=400, code=code)


def over_limit(name: str, limit: float, what: str, status: int) -> Refusal:
    reason = f"{what} is over the limit of {limit} (limits.{name})"
    return Refusal(f"limit.{name}", reason, status=status, code=INVALID_REQUEST)
