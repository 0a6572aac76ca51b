"""Turns a refusal into the answer that its reader can use."""

from collections.abc import Mapping

from msgspec import Struct

from gateway.protocol import messages
from gateway.protocol.messages import JSON, Message
from gateway.refusal import Refusal


class Answer(Struct, frozen=True):
    """What the caller gets at the end of a call: a whole response, or the last bytes of a stream."""

    status: int
    body: bytes
    headers: Mapping[str, str]
    challenge: Mapping[str, str] | None = None  # the fields of a WWW-Authenticate header


def gentle_status(status: int, message: Message, modern: bool) -> int:
    """A 429 ends the session of some legacy clients, so they get its message under 200."""
    return 200 if status == 429 and not modern and message.expects_reply else status


def refused(refusal: Refusal, message: Message, modern: bool = True) -> Answer:
    """The refusal's reason must have been masked."""
    status, data, text, challenge = (
        refusal.status,
        refusal.data,
        f"Customs: {refusal.reason}{refusal.attachment}",
        None,
    )
    if status == 401 or refusal.rule == "scope.missing":
        error = {} if refusal.rule == "token.missing" else {"error": "invalid_token"}
        challenge, data = {**error, **(data or {})}, None
    status = gentle_status(status, message, modern)
    if (refusal.for_model or status != refusal.status) and message.method == "tools/call":
        body = messages.tool_error(message.id, text, modern=modern)
    else:
        body = messages.error(message.id if message.expects_reply else None, refusal.code, text, data)
    if status == 200 and not message.expects_reply:
        status = 403  # with no reply to carry it, only the status can say no
    return Answer(status, body, {**refusal.headers, "Content-Type": JSON}, challenge)
