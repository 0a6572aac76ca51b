"""The second and third decisions: is a person behind the call, and may their agent make it?"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from gateway.exchange.values import Authorized, Caller, Opened, Request
from gateway.identity.principal import Principal
from gateway.identity.verifier import Token, require_person
from gateway.inspection import handles
from gateway.inspection.sealing import Seals
from gateway.policy.grants import AgentPolicy, RoutePolicy
from gateway.policy.permit import Permit
from gateway.policy.snapshot import ServedRoute
from gateway.protocol.messages import RESPONSE, Message
from gateway.refusal import Refusal
from schemas.control import Control, Subject

# Gives the control message in force about a subject, if there is one.
Controls = Callable[[Subject], Control | None]


def certain_refusal(route: ServedRoute, token: Token | Refusal, controls: Controls) -> Refusal | None:
    """What the caller will get whatever it asks, so that little need be spent on reading its request."""
    if isinstance(token, Refusal):
        return token
    try:
        require_person(token.principal)
        route.policy.agent(token.principal)
        check_suspension(token.principal, controls)
    except Refusal as refusal:
        return replace(refusal)
    return None


def refused_by_all(
    routes: Iterable[ServedRoute], token: Token | Refusal, controls: Controls
) -> Refusal | None:
    """What the caller will get whatever it asks, if that is so on every one of the routes."""
    refusals = []
    for route in routes:
        if not (refusal := certain_refusal(route, token, controls)):
            return None
        refusals.append(refusal)
    stranger = Refusal("agent.denied", "the agent is not named by any route here", status=403)
    return next((refusal for refusal in refusals if refusal.rule != "agent.denied"), stranger)


def identify(route: ServedRoute, token: Token) -> Caller:
    require_person(token.principal)
    owner = token.principal.owner
    return Caller(token, Seals(route.sealer, owner, route.name), owner if route.settings.knows_person else "")


def open_handles(route: ServedRoute, request: Request, caller: Caller) -> Opened:
    """Raises unless every session id, task id and other handle was sealed for this person on this route."""
    message, headers, session = request.message, request.headers, {}
    if version := headers.get("mcp-protocol-version"):
        session["mcp-protocol-version"] = version
    if not request.modern:
        if sealed := headers.get("mcp-session-id"):
            # 404 is what makes a legacy client start a session of its own.
            session["mcp-session-id"] = caller.seals.open_handle(handles.SESSION, sealed, 404)
        elif "last-event-id" in headers or message.method == "tasks/list":
            reason = "without a session, the server could answer this with another person's results"
            raise Refusal("handle.invalid", reason, status=400)
    tool = message.target if message.method == "tools/call" else ""
    edits, tasks = handles.open_protocol(message.value, caller.seals)
    if route.handles and tool:
        edits |= route.handles.open(message.params.get("arguments"), caller.seals)
    if message.method == RESPONSE:
        own_id, tool = handles.open_request_id(message, caller.seals)
        edits |= own_id
    if tasks and message.method.startswith("tasks/"):
        tool = next(reversed(tasks.values()))
    return Opened(tool, session, tasks, edits)


def authorize(
    route: ServedRoute, request: Request, caller: Caller, opened: Opened, controls: Controls
) -> Authorized:
    """Raises unless the policy allows the call, and no operator has stopped its agent or its tool."""
    principal = caller.token.principal
    agent, permit = _grant(route.policy, principal, request.message, opened.tool)
    check_suspension(principal, controls)
    if _active(controls(("quarantine", route.name, opened.tool))):
        raise Refusal("tool.quarantined", f"the tool {opened.tool} is in quarantine")
    return Authorized(route, request, caller, opened, agent, permit)


def check_suspension(principal: Principal, controls: Controls) -> None:
    if _active(controls(("suspension", principal.agent))):
        raise Refusal("agent.suspended", f"the agent {principal.agent} is suspended", status=403)
    if _active(controls(("person_suspension", principal.person))):
        raise Refusal("person.suspended", "the person behind this token is suspended", status=403)


def try_shadow(shadow: RoutePolicy, principal: Principal, message: Message, tool: str) -> Permit | Refusal:
    """What a candidate policy would say about the call."""
    try:
        permit = _grant(shadow, principal, message, tool)[1]
        permit.check_arguments(message.params.get("arguments"), principal)
    except Refusal as refusal:
        return replace(refusal)
    return permit


def _grant(
    policy: RoutePolicy, principal: Principal, message: Message, tool: str
) -> tuple[AgentPolicy, Permit]:
    """A request about a task, or an answer to what a tool asked, is authorized as a call of that tool."""
    agent = policy.agent(principal)
    method, target = ("tools/call", tool) if tool else (message.method, message.target)
    return agent, agent.authorize(method, target, message.params)


def _active(message: Control | None) -> bool:
    return message is not None and bool(message.data["active"])
