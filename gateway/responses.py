"""Turns a refusal into the answer that its reader can use."""

from collections.abc import Mapping

from aiohttp import web

from gateway.protocol import messages
from gateway.protocol.messages import Message
from gateway.refusal import UNAVAILABLE, Refusal
from gateway.site import Site
from gateway.upstream import JSON

_NO_MESSAGE = Message.bodiless("")


def unrecordable() -> Refusal:
    reason = "the call cannot be recorded at the moment; /readyz says why"
    return Refusal("audit.unavailable", reason, status=503, code=UNAVAILABLE, headers={"Retry-After": "5"})


def error_response(
    site: Site,
    route: str,
    refusal: Refusal,
    headers: Mapping[str, str],
    message: Message = _NO_MESSAGE,
    modern: bool = True,
) -> web.Response:
    """The reason must have been masked."""
    headers = {**headers, **refusal.headers, "Content-Type": JSON}
    status, data, text = refusal.status, refusal.data, f"Customs: {refusal.reason}"
    if status == 401 or refusal.rule == "scope.missing":
        headers["WWW-Authenticate"], data = site.challenge(route, refusal), None
    if refusal.attachment:
        text += f". The call succeeded, and its masked output is: {refusal.attachment}"
    if refusal.for_model and message.method == "tools/call":
        body = messages.tool_error(message.id, text, modern=modern)
    else:
        body = messages.error(message.id if message.expects_reply else None, refusal.code, text, data)
    if status == 200 and not message.expects_reply:
        status = 403  # with no reply to carry it, only the status can say no
    return web.Response(status=status, body=body, headers=headers)
