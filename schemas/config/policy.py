"""Who may call what, and what may cross."""

from collections.abc import Set
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from schemas.classes import Action
from schemas.config.base import AnyCase, Section, or_else
from schemas.config.identity import ClaimPath
from schemas.events import Label

MAX_APPROVAL_SECONDS = 7 * 86400


def _fold_classes(actions: Any) -> Any:
    if not isinstance(actions, dict):
        return {} if actions is None else actions
    folded = {str(name).lower(): action for name, action in actions.items()}
    if len(folded) < len(actions):
        raise ValueError("names a class twice")
    return folded


def _valid_schema(schema: dict[str, Any]) -> dict[str, Any]:
    import jsonschema_rs

    from schemas.validation import compile_schema

    try:
        compile_schema(schema)
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"is not a usable JSON Schema: {error.message}") from None
    return schema


Actions = Annotated[dict[str, Annotated[Action, AnyCase]], BeforeValidator(_fold_classes)]
Names = Annotated[list[str], or_else([])]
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
    issuers: Names = []
    """One of these. It ties an agent's id, which any issuer could give out, to yours."""

    def unmet(self, issuer: str, groups: Set[str], roles: Set[str]) -> tuple[str, list[str]] | None:
        """What someone lacks, and the choices of it; or None. Scopes are left out: a client can get more."""
        if self.issuers and issuer not in self.issuers:
            return "issuer", self.issuers
        if self.groups and groups.isdisjoint(self.groups):
            return "group", self.groups
        return ("role", self.roles) if self.roles and roles.isdisjoint(self.roles) else None


class Approval(Section):
    """Holds a tool call until a person approves it."""

    groups: Names = []
    """Someone else decides, from one of these groups. Absent: the caller's own person."""
    when: Annotated[dict[str, Any], AfterValidator(_valid_schema)] | None = None
    """A JSON Schema. Only a call whose arguments satisfy it is held. Absent: every call."""
    seconds: float = Field(3600, gt=0, le=MAX_APPROVAL_SECONDS)
    """How long a request waits, and how long its decision then stands."""


class Grant(Section):
    arguments: Actions = {}
    """The action for each class or group on the way to the server."""
    results: Actions = {}
    """The action for each class or group on the way back: the agent's clearance."""
    require: Requirements = Field(default_factory=Requirements)
    rate_limits: list[RateLimit] = []
    approval: Approval | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_approval_holds(cls, value: Any) -> Any:
        is_bare = isinstance(value, dict) and value.get("approval", False) is None
        return {**value, "approval": {}} if is_bare else value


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
    """What an agent may do on a route. `*` matches any text, `?` one character, and a first `!` excludes."""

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
    """Why this agent is never contained, whatever its tools."""
    contain: bool = False
    """Contain this agent even if its tools do not call for it."""


# A name in brackets is left out of the key that an error names.
Grants = Annotated[
    Annotated[Agent, Tag("[one]")] | Annotated[list[Agent], Field(min_length=1), Tag("[several]")],
    Discriminator(lambda value: "[several]" if isinstance(value, list) else "[one]"),
]


def keyed_grants(key: str, grants: Agent | list[Agent]) -> list[tuple[str, Agent]]:
    """Each of an agent's grants, with its configuration key."""
    if isinstance(grants, Agent):
        return [(key, grants)]
    return [(f"{key}.{index}", grant) for index, grant in enumerate(grants)]


class Profile(Section):
    """Actions that lie between the defaults and an agent's own. They never loosen an `outbound` tool."""

    arguments: Actions = {}
    """The action for each class or group on the way to the server."""
    results: Actions = {}
    """The action for each class or group on the way back."""
    restores: Names = []
    """Classes or groups whose pseudonyms the tools get as real values, if they pass in `arguments`."""


_ORDINARY_IN_CODE = {"pii": "pass", "secret.sample": "pass"}
BUILT_IN_PROFILES: dict[str, dict[str, Any]] = {
    "workspace": {"arguments": _ORDINARY_IN_CODE, "results": _ORDINARY_IN_CODE},
    "internal": {"arguments": {"pii": "pass"}, "results": {"pii": "pseudonymize"}, "restores": ["pii"]},
}


class Machine(Section):
    """An agent that runs with no person present."""

    answers_to: str = Field(min_length=1)
    """The person who answers for it, as the record is to name them."""
    issuer: str | None = None
    """The issuer of its tokens. Absent: any that is configured."""


class Tool(Section):
    """Facts about a tool, or a glob of tools, whichever agent calls it."""

    labels: Labels | None = None
    """Replaces the route's labels."""
    destinations: Names | None = None
    """The arguments that say where an `outbound` tool sends, such as `to` or `message.cc`."""
    place: list[str] | None = None
    """The arguments that name the file or record, the thing itself last. Absent: guessed from their names."""
