"""What the readers of spans and of logs share: OTLP/HTTP in its two encodings, protobuf and JSON."""

import base64
from collections.abc import Iterable
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from gateway.protocol.messages import JSON
from gateway.refusal import Refusal, bad_request
from schemas import events

Export = TypeVar("Export", bound=Message)

MAX_ITEMS = 10_000
# A reporter's clock is its own claim. One that is further off than this is not believed.
MAX_AGE_SECONDS, MAX_LEAD_SECONDS = 24 * 3600, 300

PROTOBUF = "application/x-protobuf"
# The operation of what is recorded only to link or explain a decision, and is none itself.
STEP = "step"

# The attributes that name a tool, a model or an agent, in OpenTelemetry's conventions and OpenInference's.
_NAMES = (
    *("gen_ai.tool.name", "gen_ai.response.model", "gen_ai.request.model", "gen_ai.agent.name"),
    *("tool.name", "llm.model_name", "embedding.model_name", "agent.name"),
)


def parse(request: Export, body: bytes, media_type: str) -> Export:
    try:
        if media_type != PROTOBUF:
            return json_format.Parse(body, request, ignore_unknown_fields=True)
        request.ParseFromString(body)
        return request
    except (DecodeError, json_format.Error, ValueError):
        raise bad_request("request.malformed", "the report is not an OTLP export") from None


def items_of(sources: Iterable[Any], scopes: str, items: str) -> list[Any]:
    """An export's spans or log records, which it groups by their source and then by their scope."""
    found = [it for source in sources for scope in getattr(source, scopes) for it in getattr(scope, items)]
    if len(found) > MAX_ITEMS:
        reason = f"a report may hold at most {MAX_ITEMS} {items.replace('_', ' ')}"
        raise Refusal("limit.spans", reason, status=413)
    return found


def reply(response: Message, media_type: str) -> bytes:
    if media_type == JSON:
        return json_format.MessageToJson(response, indent=None).encode()
    return response.SerializeToString()


def hex_id(raw: bytes, size: int, media_type: str) -> str:
    """A trace's or a span's id. OTLP's JSON writes it in hex, which protobuf has read as Base64."""
    try:
        return (raw if media_type == PROTOBUF else bytes.fromhex(base64.b64encode(raw).decode()))[:size].hex()
    except ValueError:
        raise bad_request("request.malformed", "an id in the report is not in hex") from None


def believed(nanoseconds: int) -> int:
    """The time to record, in microseconds."""
    claimed, now = nanoseconds // 1000, events.now()
    return claimed if now - MAX_AGE_SECONDS * 10**6 <= claimed <= now + MAX_LEAD_SECONDS * 10**6 else now


def target(attributes: dict[str, Any]) -> str:
    return next((str(attributes[name]) for name in _NAMES if name in attributes), "")


def mapping(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: plain(pair.value) for pair in pairs}


def plain(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return mapping(value.kvlist_value.values)
        case "bytes_value" | None:
            return None
    return getattr(value, kind)
