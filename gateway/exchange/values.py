"""What each step of a call hands to the next: `Request`, `Caller`, `Authorized`, `Cleared`."""

from collections.abc import Mapping

from msgspec import Struct

from gateway.catalogue.definitions import Definition
from gateway.identity.verifier import Token
from gateway.inspection.echoes import Echoes
from gateway.inspection.inspector import Inspection
from gateway.inspection.sealing import Seals
from gateway.inspection.stand_ins import StandIns
from gateway.policy.grants import AgentPolicy
from gateway.policy.permit import Permit
from gateway.policy.snapshot import ServedRoute
from gateway.protocol.jsontext import Edits
from gateway.protocol.messages import Message
from gateway.protocol.mirrors import Declared


class Request(Struct, frozen=True):
    """A message in a revision that is served, whose headers agree with it."""

    message: Message
    headers: Mapping[str, str]  # names in lower case
    modern: bool


class Caller(Struct, frozen=True):
    """A verified person and agent, on one route."""

    token: Token
    seals: Seals
    scope: str  # whose tool definitions apply: the person's if the server knows who asks, else everyone's


class Opened(Struct, frozen=True):
    """What the sealed handles in a request stand for."""

    tool: str  # the tool that is called, or whose task is asked about
    session: Mapping[str, str]  # the version and session headers, as the server gets them
    tasks: Mapping[str, str]  # the tool of each task that is named
    edits: Edits  # which put the server's own handles back in the body


class Authorized(Struct, frozen=True):
    """A request that the route's policy allows."""

    route: ServedRoute
    request: Request
    caller: Caller
    opened: Opened
    agent: AgentPolicy
    permit: Permit


class Cleared(Struct, frozen=True):
    """A call whose arguments may go to the server."""

    call: Authorized
    body: bytes
    headers: Mapping[str, str]
    inspection: Inspection | None  # None if the request has no body
    definition: Definition | None  # of the tool, as the agent knows it
    stand_ins: StandIns  # for the place that the call names
    echoes: Echoes | None = None  # finds the values that the server got back
    options: Mapping[str, str] = {}  # the headers that the route passes on
    declared: Declared = {}  # the arguments that the server wants mirrored in headers
