"""Model decisions arrive as OTLP spans or logs, and the reporter learns what was not kept."""

import json

import pytest
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import LogRecord
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider

from tests.support.programs import free_port
from tests.support.stack import Stack, fetch


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    routes = {"crm": {"upstream": f"http://127.0.0.1:{free_port()}/mcp", "agents": {"bot": {}}}}
    stack = Stack(tmp_path_factory.mktemp("reports"), routes=routes)
    with stack.running("gateway"):
        yield stack


def post(stack, path, person, body, media_type="application/json"):
    headers = {"Content-Type": media_type, "Authorization": f"Bearer {stack.token(person=person)}"}
    return fetch(stack.base + path, "POST", body, headers)


def recorded(stack, person, *fields):
    records = [event["record"] for event in stack.events("model") if event["record"]["person"] == person]
    return sorted(tuple(record[name] for name in fields) for record in records)


def test_spans_of_each_convention_are_kept_and_the_rest_is_reported_as_rejected(stack):
    def span(number, parent, attributes):
        pairs = [{"key": key, "value": {"stringValue": text}} for key, text in attributes.items()]
        ids = {"traceId": "ab" * 16, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}"}
        return {"name": "a span", "attributes": pairs, **ids}

    spans = [
        span(1, 99, {"http.url": "https://private.example"}),
        span(2, 1, {"openinference.span.kind": "LLM", "llm.model_name": "model-1"}),
        span(3, 1, {"openinference.span.kind": "TOOL", "tool.name": "refund"}),
        span(4, 3, {"mcp.method.name": "tools/call"}),
        span(5, 4, {"http.method": "POST"}),
    ]
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()
    assert post(stack, "/v1/traces", "spans", body).json["partialSuccess"]["rejectedSpans"] == "1"
    kept = [("chat", "model-1"), ("execute_tool", "refund"), ("mcp", ""), ("step", "")]
    assert recorded(stack, "spans", "method", "target") == kept
    assert "private.example" not in json.dumps(stack.events("model"))

    request = trace_service_pb2.ExportTraceServiceRequest()
    request.resource_spans.add().scope_spans.add().spans.add(name="other")
    answer = post(stack, "/v1/traces", "spans", request.SerializeToString(), "application/x-protobuf")
    assert (
        trace_service_pb2.ExportTraceServiceResponse.FromString(answer.body).partial_success.rejected_spans
        == 1
    )


def test_a_decision_sent_as_a_log_by_the_stock_exporter_is_a_child_of_its_span(stack):
    provider, headers = LoggerProvider(), {"Authorization": f"Bearer {stack.token(person='logs')}"}
    provider.add_log_record_processor(
        SimpleLogRecordProcessor(OTLPLogExporter(f"{stack.base}/v1/logs", headers=headers))
    )
    with TracerProvider().get_tracer("agent").start_as_current_span("turn") as span:
        for name in ("gen_ai.user.message", "gen_ai.choice", "cache.hit"):
            said = {"gen_ai.request.model": "model-1"} if name == "gen_ai.choice" else {}
            record = LogRecord(
                event_name=name, attributes=said, body={"content": "Write to ana@corp.example"}
            )
            provider.get_logger("agent").emit(record)
    parent = f"{span.get_span_context().span_id:016x}"
    kept = [("chat", "model-1", parent), ("step", "", parent)]
    assert recorded(stack, "logs", "method", "target", "parent_id") == kept
    assert "ana@" not in json.dumps(stack.events("model"))

    body = json.dumps(
        {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"eventName": "cache.hit"}]}]}]}
    ).encode()
    assert post(stack, "/v1/logs", "logs", body).json["partialSuccess"]["rejectedLogRecords"] == "1"
    assert post(stack, "/v1/logs", "logs", b"[").status == 400
