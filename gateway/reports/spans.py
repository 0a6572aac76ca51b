"""Reads model decisions reported as spans, in the GenAI, MCP and OpenInference conventions."""

from typing import Any

import orjson
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from gateway.reports import otlp
from gateway.reports.report import Reading, Report

# OpenInference's kinds of span, as GenAI operations.
_OPERATIONS = {
    "LLM": "chat",
    "TOOL": "execute_tool",
    "AGENT": "invoke_agent",
    "CHAIN": "invoke_workflow",
    "EMBEDDING": "embeddings",
    "RETRIEVER": "retrieval",
}
_REJECTED = "spans with no gen_ai.*, mcp.* or openinference.span.kind attribute are not recorded"


def read(body: bytes, media_type: str) -> Reading:
    """Any other span is kept only if it is above such a span, since links pass through it: by name alone."""
    request = otlp.parse(service.ExportTraceServiceRequest(), body, media_type)
    spans = otlp.items_of(request.resource_spans, "scope_spans", "spans")
    reports, others = [], {(span.trace_id, span.span_id): span for span in spans if not _is_known(span)}
    for span in filter(_is_known, spans):
        reports.append(_report(span, media_type))
        above: Span | None = span
        while above and (above := others.pop((above.trace_id, above.parent_span_id), None)):
            reports.append(_report(above, media_type))
    response = service.ExportTraceServiceResponse()
    if rejected := len(spans) - len(reports):
        response.partial_success.rejected_spans, response.partial_success.error_message = rejected, _REJECTED
    return Reading(reports, otlp.reply(response, media_type))


def _is_known(span: Span) -> bool:
    return any(
        pair.key.startswith(("gen_ai.", "mcp.", "openinference.span.kind")) for pair in span.attributes
    )


def _operation(span: Span, attributes: dict[str, Any]) -> str:
    if "gen_ai.operation.name" in attributes:
        return str(attributes["gen_ai.operation.name"])
    if "openinference.span.kind" in attributes:
        return _OPERATIONS.get(str(attributes["openinference.span.kind"]).upper(), otlp.STEP)
    if any(name.startswith("mcp.") for name in attributes):
        return "mcp"
    return span.name if attributes else otlp.STEP


def _report(span: Span, media_type: str) -> Report:
    attributes, noted = (otlp.mapping(span.attributes), span.events) if _is_known(span) else ({}, ())
    lasted = (span.end_time_unix_nano - span.start_time_unix_nano) // 1000
    fields = {
        "time": otlp.believed(span.start_time_unix_nano),
        "duration_us": min(max(0, lasted), otlp.MAX_AGE_SECONDS * 10**6),
        "trace_id": otlp.hex_id(span.trace_id, 16, media_type),
        "span_id": otlp.hex_id(span.span_id, 8, media_type),
        "parent_id": otlp.hex_id(span.parent_span_id, 8, media_type),
        "method": _operation(span, attributes),
        "target": otlp.target(attributes),
    }
    events = [{"name": event.name, "attributes": otlp.mapping(event.attributes)} for event in noted]
    return Report(
        "model", fields, orjson.dumps({"span": span.name, "attributes": attributes, "events": events})
    )
