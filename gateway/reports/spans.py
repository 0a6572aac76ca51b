"""Reads model decisions, reported as OpenTelemetry GenAI spans over OTLP/HTTP."""

import base64
from collections.abc import Iterator
from typing import Any

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from gateway.refusal import Refusal, bad_request
from gateway.reports.report import Report
from schemas import events

MAX_SPANS = 10_000
# A reporter's clock is its own claim. One that is further off than this is not believed.
MAX_AGE_SECONDS, MAX_LEAD_SECONDS = 24 * 3600, 300

PROTOBUF = "application/x-protobuf"


def read(body: bytes, media_type: str) -> Iterator[Report]:
    """Spans with no `gen_ai.` attribute are accepted and dropped. Identity comes from the token alone."""
    request = _parse(body, media_type)
    spans = [
        span for source in request.resource_spans for scope in source.scope_spans for span in scope.spans
    ]
    if len(spans) > MAX_SPANS:
        raise Refusal("limit.spans", f"a report may hold at most {MAX_SPANS} spans", status=413)
    for span in spans:
        attributes = _mapping(span.attributes)
        if any(name.startswith("gen_ai.") for name in attributes):
            yield _report(span, attributes)


def _parse(body: bytes, media_type: str) -> ExportTraceServiceRequest:
    try:
        if media_type == PROTOBUF:
            return ExportTraceServiceRequest.FromString(body)
        request = json_format.Parse(body, ExportTraceServiceRequest(), ignore_unknown_fields=True)
        for span in (
            span for source in request.resource_spans for scope in source.scope_spans for span in scope.spans
        ):
            # OTLP's JSON writes ids in hex, which protobuf has just read as Base64.
            for name in ("trace_id", "span_id", "parent_span_id"):
                setattr(span, name, bytes.fromhex(base64.b64encode(getattr(span, name)).decode()))
        return request
    except (DecodeError, json_format.Error, ValueError):
        raise bad_request("request.malformed", "the report is not an OTLP trace export") from None


def _report(span: Span, attributes: dict[str, Any]) -> Report:
    start, now = span.start_time_unix_nano // 1000, events.now()
    believable = now - MAX_AGE_SECONDS * 10**6 <= start <= now + MAX_LEAD_SECONDS * 10**6
    names = ("gen_ai.tool.name", "gen_ai.response.model", "gen_ai.request.model", "gen_ai.agent.name")
    fields = {
        "time": start if believable else now,
        "duration_us": min(max(0, span.end_time_unix_nano // 1000 - start), MAX_AGE_SECONDS * 10**6),
        "trace_id": span.trace_id[:16].hex(),
        "span_id": span.span_id[:8].hex(),
        "parent_id": span.parent_span_id[:8].hex(),
        "method": str(attributes.get("gen_ai.operation.name", span.name)),
        "target": next((str(attributes[name]) for name in names if name in attributes), ""),
    }
    noted = [{"name": event.name, "attributes": _mapping(event.attributes)} for event in span.events]
    return Report(
        "model", fields, orjson.dumps({"span": span.name, "attributes": attributes, "events": noted})
    )


def _mapping(pairs: Any) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _mapping(value.kvlist_value.values)
        case "bytes_value" | None:
            return None
    return getattr(value, kind)
