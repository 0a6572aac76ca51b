"""JSON-RPC messages from callers, the frames that servers send, and the errors that Customs writes."""

import re
from typing import Any, Final

import orjson
from msgspec import Struct

from gateway.protocol import jsontext, sse
from gateway.refusal import INVALID_PARAMS, PARSE_ERROR, bad_request, over_limit
from schemas.config.limits import Limits

META: Final = "io.modelcontextprotocol/"
VERSION_KEY: Final = META + "protocolVersion"
CAPABILITIES_KEY: Final = META + "clientCapabilities"

JSON: Final = "application/json"
EVENT_STREAM: Final = "text/event-stream"
BOTH: Final = f"{JSON}, {EVENT_STREAM}"

# What stands for the method of a legacy request that has none.
RESPONSE, STREAM, END_SESSION = "(response)", "GET", "DELETE"
SUBSCRIPTIONS: Final = (STREAM, "subscriptions/listen")

# The parameter that names what a method acts on.
TARGETS: Final = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "resources/subscribe": "uri",
    "resources/unsubscribe": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
    "tasks/result": "taskId",
}

# The member of a method's result that holds a list.
LISTS: Final = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "resources/read": "contents",
}

_ENVELOPE = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_DECISIVE = frozenset(
    {"_meta", "name", "uri", "arguments", "ref", "notifications", "taskId", "requestState", "type"}
    | {"resourceSubscriptions", "taskIds"}
)
_FOLDED = {key.casefold() for key in _DECISIVE}
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}")

Id = str | int | None


class Message(Struct, frozen=True):
    """What a caller sent. `id` is None for a notification, and for a legacy GET or DELETE."""

    raw: bytes
    value: dict[str, Any]
    id: Id
    method: str
    params: dict[str, Any]
    meta: dict[str, Any]
    target: str = ""  # the tool, prompt, resource or task that it names

    @classmethod
    def bodiless(cls, http_method: str) -> "Message":
        return cls(b"", {}, None, http_method, {}, {})

    @property
    def expects_reply(self) -> bool:
        return self.id is not None and self.method != RESPONSE


class Frame(Struct, frozen=True):
    """What a server sends in one piece: a response's body, or one event of a stream."""

    data: bytes  # empty for an event that holds no message
    event: sse.Event | None = None
    status: int = 200


# Stands for a long silence on a stream.
QUIET: Final = Frame(b"")


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def target_of(method: str, params: dict[str, Any]) -> str:
    if method == "completion/complete":
        ref = params.get("ref")
        name = jsontext.get(ref, "name" if jsontext.get(ref, "type") == "ref/prompt" else "uri")
    else:
        name = params.get(TARGETS[method]) if method in TARGETS else None
    return name if isinstance(name, str) else ""


def parse(raw: bytes, limits: Limits) -> Message:
    """Reads one message as far as its id and method, so that any later refusal can name them."""
    if jsontext.has_more_values(raw, limits.values):
        raise over_limit("values", limits.values, "the request's count of values", 413)
    try:
        value = jsontext.parse_strictly(raw, limits.depth)
    except jsontext.TooDeep:
        raise over_limit("depth", limits.depth, "the request's nesting", 400) from None
    except jsontext.DuplicateKey:
        raise bad_request("request.duplicate_key", "an object in the request has a duplicate key") from None
    except ValueError as error:
        raise bad_request("request.malformed", f"the request is not JSON: {error}", PARSE_ERROR) from None
    if isinstance(value, list):
        raise bad_request("request.batch", "batches are not served; send one message in each request")
    if not isinstance(value, dict):
        raise bad_request("request.invalid", "the request must be a JSON-RPC object")
    message_id, method, params = value.get("id"), value.get("method", RESPONSE), value.get("params")
    method, params = method if isinstance(method, str) else "", params if isinstance(params, dict) else {}
    meta = params.get("_meta")
    return Message(
        raw,
        value,
        message_id if type(message_id) in (str, int) else None,
        method,
        params,
        meta if isinstance(meta, dict) else {},
        target_of(method, params),
    )


def check_envelope(message: Message) -> None:
    value = message.value
    if value.get("jsonrpc") != "2.0" or not value.keys() <= _ENVELOPE:
        raise bad_request("request.invalid", 'the request must have "jsonrpc": "2.0" and only its members')
    if ("method" in value) + ("result" in value) + ("error" in value) != 1:
        raise bad_request("request.invalid", "the request must have one of method, result and error")
    if value.get("method") in (RESPONSE, STREAM, END_SESSION) or not message.method:
        raise bad_request("request.invalid", "the request's method must be a method's name")
    if message.id is None:
        if "id" in value and "error" not in value:
            raise bad_request("request.invalid", "the request's id must be a string or an integer")
        if "error" not in value and not message.method.startswith("notifications/"):
            raise bad_request("request.invalid", "only a notification may lack an id")
    if value.get("params") is not None and not isinstance(value["params"], dict):
        raise bad_request("request.invalid", "params must be an object", INVALID_PARAMS)
    for part in (message.params, message.params.get("ref"), message.params.get("notifications")):
        # Some servers match keys in any letter case, and would act on one that we had not read.
        if isinstance(part, dict) and not _FOLDED.isdisjoint(map(str.casefold, part.keys() - _DECISIVE)):
            raise bad_request("request.invalid", "a parameter's name is in the wrong letter case")


def trace_of(traceparent: Any) -> tuple[str, str] | None:
    """The trace and span ids of a W3C `traceparent`."""
    match = _TRACEPARENT.fullmatch(traceparent) if isinstance(traceparent, str) else None
    return (match[1], match[2]) if match else None


def error(message_id: Id, code: int, text: str, data: Any = None) -> bytes:
    details = {"code": code, "message": text} | ({} if data is None else {"data": data})
    return orjson.dumps({"jsonrpc": "2.0", "id": message_id, "error": details})


def tool_error(message_id: Id, text: str, *, modern: bool) -> bytes:
    result = {"content": [{"type": "text", "text": text}], "isError": True}
    complete = {"resultType": "complete"} if modern else {}
    return orjson.dumps({"jsonrpc": "2.0", "id": message_id, "result": result | complete})
