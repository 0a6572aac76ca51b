"""Tells a legacy server that what it asked of the person will not come, so that it does not wait for ever."""

from contextlib import suppress

import orjson

from gateway.budget import Hold
from gateway.exchange.values import Authorized
from gateway.protocol import messages
from gateway.protocol.jsontext import get
from gateway.protocol.messages import BOTH, RESPONSE
from gateway.refusal import DENIED, Refusal
from gateway.registry import InForce
from gateway.upstream.server import OWN_REQUEST_SECONDS
from gateway.upstream.transport import Outgoing


async def decline(in_force: InForce, call: Authorized, hold: Hold) -> bool:
    """Sends a refusal in place of the caller's blocked answer, and says whether the server took it."""
    answer, route, token = call.request.message, call.route, call.caller.token
    own_id = orjson.loads(sealed) if (sealed := call.opened.edits.get(("id",))) else answer.id
    if get(answer.value, "result", "action"):  # an elicitation, which has a way to say no
        body = orjson.dumps({"jsonrpc": "2.0", "id": own_id, "result": {"action": "decline"}})
    else:
        body = messages.error(own_id, DENIED, "Customs: the policy does not let the answer through")
    fields = {"route": route.name, "server": route.uri, "method": RESPONSE, **token.principal.fields}
    await in_force.recorder.event("upstream", fields | {"reason": "declined in place of a blocked answer"})
    server = in_force.servers[route.name]
    outgoing = Outgoing(RESPONSE, body, {"Accept": BOTH, **call.opened.session}, OWN_REQUEST_SECONDS, hold)
    with suppress(Refusal):
        reply = await server.send(outgoing, await server.credentials.issue(token))
        reply.close(answered=True)
        return reply.status < 300
    return False
