"""The one way in from a server. Whatever it sends, to a caller or to the gateway itself, is read here."""

from typing import Any

from msgspec import Struct

from gateway.identity.secret import Secret
from gateway.protocol import jsontext
from gateway.protocol.jsontext import get
from gateway.protocol.messages import Message
from gateway.refusal import HEADER_MISMATCH, UpstreamFault, over_limit, upstream_fault
from schemas.config.limits import Limits

# Past this size, a result's structured output is left unparsed.
OUTLINE_BYTES = 128 * 1024
MAX_BATCH = 100


class Received(Struct, frozen=True):
    """One JSON-RPC message from a server, with the route's credential taken out."""

    raw: bytes
    value: dict[str, Any]
    scrubbed: bool  # it held the credential
    answers: bool  # it is the reply to the request
    tools: list[bytes] | None  # the text of each tool, if it lists tools

    @property
    def outdates_tools(self) -> bool:
        if "error" in self.value:
            return bool(get(self.value, "error", "code") == HEADER_MISMATCH)
        return self.value.get("method") == "notifications/tools/list_changed"


def receive(data: bytes, asked: Message, credential: Secret, limits: Limits) -> list[Received]:
    """The messages in a body or an event, with the reply last. Servers of 2025-03-26 may send several."""
    if jsontext.has_more_values(data, limits.values):
        raise over_limit("values", limits.values, "the count of values in the upstream's message", 502)
    value = _parse(data)
    if not (isinstance(value, list) and value):
        return [_receive(data, value, asked, credential)]
    if len(value) > MAX_BATCH:
        reason = f"the upstream sent more than {MAX_BATCH} messages in one batch"
        raise upstream_fault("invalid", reason, rule="limit.batch")
    pairs = zip(jsontext.items(data), value, strict=True)
    return sorted((_receive(*pair, asked, credential) for pair in pairs), key=lambda each: each.answers)


def listed(raw: bytes, result: dict[str, Any], key: str) -> list[bytes]:
    """The exact text of each item in one of a result's lists."""
    spans = jsontext.locate(raw, [("result", key)])
    if len(spans) > 1 or not isinstance(result[key], list):
        raise upstream_fault("invalid", f"the upstream's {key} is not one list")
    return jsontext.items(raw[slice(*spans[0][1])])


def _parse(data: bytes) -> Any:
    try:
        return jsontext.parse_tolerantly(data) if len(data) <= OUTLINE_BYTES else jsontext.parse_outline(data)
    except ValueError:
        raise _not_json_rpc() from None


def _not_json_rpc() -> UpstreamFault:
    return upstream_fault("invalid", "the upstream's reply is not a JSON-RPC message")


def _receive(sent: bytes, value: Any, asked: Message, credential: Secret) -> Received:
    if (raw := credential.scrub(sent)) is not sent:
        value = _parse(raw)
    if not isinstance(value, dict):
        raise _not_json_rpc()
    if "method" in value:
        answers = False
    elif value.get("id") is not None and ("result" in value or "error" in value):
        answers = str(value["id"]) == str(asked.id)  # some servers turn a number into a string
    elif "error" in value and "result" not in value:
        answers = True  # an error about an unreadable request has no id
    else:
        raise _not_json_rpc()
    answers, result, tools = answers and asked.expects_reply, value.get("result"), None
    # A result that answers something else could answer a list, so its shape decides.
    if isinstance(result, dict) and "tools" in result and (asked.method == "tools/list" or not answers):
        tools = listed(raw, result, "tools")
    return Received(raw, value, raw is not sent, answers, tools)
