"""What a legacy caller's message does to its other calls in the same session."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import orjson

from gateway.budget import Hold
from gateway.exchange.values import Authorized
from gateway.protocol import messages
from gateway.protocol.jsontext import get
from gateway.protocol.messages import RESPONSE
from gateway.refusal import DENIED, Refusal
from gateway.registry import Registry
from gateway.upstream.server import OwnSession
from gateway.upstream.translation.sessions import is_ours
from gateway.upstream.transport import SESSION

if TYPE_CHECKING:
    from gateway.relay import Relay


def _in_session(relays: Iterable["Relay"], call: Authorized) -> list[tuple["Relay", Authorized]]:
    def session_of(call: Authorized) -> tuple[object, ...]:
        return call.caller.token.principal.owner, call.route.name, call.opened.session.get(SESSION)

    ours = session_of(call)
    return [(each, each.call) for each in relays if each.call and session_of(each.call) == ours]


def cancel(relays: Iterable["Relay"], notice: Authorized) -> None:
    """In a session with the gateway, ends the call that a cancellation names, at its server too."""
    named = notice.request.message.params.get("requestId")
    for relay, call in _in_session(relays, notice) if is_ours(notice.opened.session.get(SESSION, "")) else ():
        if call.request.message.expects_reply and call.request.message.id == named:
            relay.interrupt(Refusal("request.cancelled", "the caller cancelled the call", decision="pass"))


async def decline(registry: Registry, call: Authorized, refusal: Refusal, hold: Hold) -> bool:
    """For a blocked answer to a server's request: ends the call that asked, and tells the server no.

    Says whether the server took that.
    """
    asking = [
        relay
        for relay, other in _in_session(registry.open_calls, call)
        if other.request.message.method == "tools/call" and call.opened.tool in ("", other.opened.tool)
    ]
    in_force = registry.in_force
    answer, route, token = call.request.message, call.route, call.caller.token
    own_id = orjson.loads(sealed) if (sealed := call.opened.edits.get(("id",))) else answer.id
    if get(answer.value, "result", "action"):  # an elicitation, which has a way to say no
        body = orjson.dumps({"jsonrpc": "2.0", "id": own_id, "result": {"action": "decline"}})
    else:
        body = messages.error(own_id, DENIED, "Customs: the policy does not let the answer through")
    fields = {"route": route.name, "server": route.uri, "method": RESPONSE, **token.principal.fields}
    await in_force.recorder.event("upstream", fields | {"reason": "declined in place of a blocked answer"})
    reason = f"the server asked for input, and was told no because {refusal.reason}"
    ending = Refusal(refusal.rule, reason, for_model=True, advice_on="")
    taken, asked = False, asking if len(asking) == 1 else []
    for relay in asked:
        relay.ending = ending  # in case the server's own answer to the decline comes first
    with suppress(Refusal):
        session = OwnSession(in_force.servers[route.name], call.opened.session, token, hold)
        taken = await session.tell(RESPONSE, body)
    for relay in asked:
        relay.interrupt(ending)
    return taken
