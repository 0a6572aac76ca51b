"""Who may call what, and what may cross."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from schemas.classes import Action
from schemas.config.base import AnyCase, Section
from schemas.config.identity import ClaimPath
from schemas.events import Label


def _fold_classes(actions: Any) -> Any:
    if not isinstance(actions, dict):
        return {} if actions is None else actions
    folded = {str(name).lower(): action for name, action in actions.items()}
    if len(folded) < len(actions):
        raise ValueError("names a class twice")
    return folded


def _none_is_empty(value: Any) -> Any:
    return [] if value is None else value


def _valid_schema(schema: dict[str, Any]) -> dict[str, Any]:
    import jsonschema_rs

    from schemas.validation import compile_schema

    try:
        compile_schema(schema)
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"is not a usable JSON Schema: {error.message}") from None
    return schema


Actions = Annotated[dict[str, Annotated[Action, AnyCase]], BeforeValidator(_fold_classes)]
Names = Annotated[list[str], BeforeValidator(_none_is_empty)]
Labels = list[Annotated[Label, AnyCase]]


class RateLimit(Section):
    """At most so many calls in a period, counted across workers, and across replicas that share `state`."""

    calls: int = Field(gt=0)
    """How many."""
    seconds: float = Field(60, gt=0)
    """In how long."""
    per: list[Annotated[Literal["person", "agent", "tool"], AnyCase]] = ["person"]
    """What gets an allowance of its own."""


class Requirements(Section):
    """What the caller's token must hold."""

    scopes: Names = []
    """All of these."""
    groups: Names = []
    """One of these."""
    roles: Names = []
    """One of these."""


class Grant(Section):
    arguments: Actions = {}
    """The action for each class or group on the way to the server."""
    results: Actions = {}
    """The action for each class or group on the way back: the agent's clearance."""
    require: Requirements = Field(default_factory=Requirements)
    rate_limits: list[RateLimit] = []


class ToolGrant(Grant):
    """One tool, or a glob of tools. Its actions override the agent's; its conditions add to the agent's."""

    ignore_rules: Names = []
    """Detector rules, as globs, whose findings pass for this tool."""
    arguments_schema: Annotated[dict[str, Any], AfterValidator(_valid_schema)] | None = None
    """A JSON Schema that the arguments must satisfy."""
    equals_claim: dict[str, ClaimPath] = {}
    """Arguments that must equal a claim of the caller's token."""


def _long_form(tools: Any) -> Any:
    if isinstance(tools, str):
        raise ValueError("must be a list: put the name in brackets")
    if isinstance(tools, list):
        if not all(isinstance(name, str) for name in tools):
            raise ValueError("a list holds only names, as text; for settings by tool, leave out the dashes")
        return dict.fromkeys(tools)
    return {} if tools is None else tools


class Agent(Grant):
    """What one agent may do on one route. In globs, `*` matches any text and `?` one character."""

    tools: Annotated[
        dict[str, ToolGrant],
        BeforeValidator(_long_form, json_schema_input_type=list[str] | dict[str, ToolGrant] | None),
    ] = {}
    """Names or globs, as a list or with settings for each. Absent: none."""
    resources: Names = []
    """Globs of resource URIs. Absent: none."""
    prompts: Names = []
    """Names or globs. Absent: none."""
    trifecta_waiver: str | None = Field(None, min_length=1)
    """Why this agent may read private data, read untrusted content and send outside."""


class Tool(Section):
    """Facts about a tool, or a glob of tools, whichever agent calls it."""

    labels: Labels | None = None
    """Replaces the route's labels."""
