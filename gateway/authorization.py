"""The third decision, for a live call: the policy, and what only the running gateway knows beside it."""

from gateway import arguments, handles
from gateway.call import Call
from gateway.policy import AgentPolicy, Permit, RoutePolicy
from gateway.refusal import Refusal


async def authorize(call: Call) -> None:
    message, route = call.message, call.route
    if message.method == "tools/call":
        call.tool = message.target
    _open_handles(call)
    if route.shadow:
        try:
            call.shadow = _permit(call, route.shadow)[1]
            call.shadow.check_arguments(message.params.get("arguments"), call.token.principal)
        except Refusal as refusal:
            call.shadow = refusal
    call.agent, call.permit = _permit(call, route.policy)
    _check_suspension(call)
    if call.permit.rate_limits and message.target:
        call.setup.services.rates.admit(
            call.permit.rate_limits, call.token.principal, call.tool or message.target
        )
    if issued := await route.upstream.credential(call.token):
        call.credential = issued.secret
    if call.tool:
        await arguments.load_definition(call)


def _open_handles(call: Call) -> None:
    message = call.message
    if not call.modern:
        if session := call.headers.get("mcp-session-id"):
            # 404 is what makes a legacy client start a session of its own.
            call.session["mcp-session-id"] = call.seals.open_handle(handles.SESSION, session, 404)
        elif "last-event-id" in call.headers or message.method == "tasks/list":
            reason = "without a session, the server could answer this with another person's results"
            raise Refusal("handle.invalid", reason, status=400)
    call.opened = handles.open_protocol(message.value, call.seals, call.tasks)
    if call.route.handles and call.tool:
        call.opened |= call.route.handles.open(message.params.get("arguments"), call.seals)
    if message.method.startswith("tasks/") and call.tasks:
        call.tool = next(reversed(call.tasks.values()))


def _permit(call: Call, policy: RoutePolicy) -> tuple[AgentPolicy, Permit]:
    """A request about a task is authorized as a call of the task's tool."""
    principal, message = call.token.principal, call.message
    agent = policy.agent(principal.agent)
    method, target = ("tools/call", call.tool) if call.tool else (message.method, message.target)
    return agent, agent.authorize(principal, method, target, message.params)


def _check_suspension(call: Call) -> None:
    agent = call.token.principal.agent
    suspension = call.setup.services.control.get(("suspension", agent))
    if suspension and suspension.data["active"]:
        raise Refusal("agent.suspended", f"the agent {agent} is suspended", status=403)


def reauthorize(call: Call) -> None:
    """A stream that outlasts a reload, a suspension or a quarantine obeys it."""
    _check_suspension(call)
    call.route.pins.check_quarantine(call.tool)
    newest = call.setup
    while newest.successor:
        newest = newest.successor
    if newest.version != call.facts["policy_version"]:
        call.facts["policy_version"] = newest.version
        if call.route.name not in newest.routes:
            raise Refusal("route.unknown", "this server is no longer served")
        call.agent, call.permit = _permit(call, newest.routes[call.route.name].policy)
