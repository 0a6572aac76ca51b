"""Reads model decisions reported as log records, which is how the GenAI conventions carry events."""

import orjson
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from gateway.reports import otlp
from gateway.reports.report import Reading, Report

_REJECTED = "log records with no gen_ai.* event name or attribute are not recorded"


def read(body: bytes, media_type: str) -> Reading:
    request = otlp.parse(service.ExportLogsServiceRequest(), body, media_type)
    records = otlp.items_of(request.resource_logs, "scope_logs", "log_records")
    reports = [report for record in records if (report := _report(record, media_type))]
    response = service.ExportLogsServiceResponse()
    if rejected := len(records) - len(reports):
        response.partial_success.rejected_log_records = rejected
        response.partial_success.error_message = _REJECTED
    return Reading(reports, otlp.reply(response, media_type))


def _report(record: LogRecord, media_type: str) -> Report | None:
    """The record, as a child of the span in which it was emitted."""
    attributes = otlp.mapping(record.attributes)
    event = record.event_name or str(attributes.get("event.name", ""))
    if not any(name.startswith("gen_ai.") for name in (event, *attributes)):
        return None
    # Events such as gen_ai.user.message hold what the model was given, and gen_ai.choice what it answered.
    decides = not event.endswith((".message", ".evaluation.result"))
    fields = {
        "time": otlp.believed(record.time_unix_nano or record.observed_time_unix_nano),
        "trace_id": otlp.hex_id(record.trace_id, 16, media_type),
        "parent_id": otlp.hex_id(record.span_id, 8, media_type),
        "method": str(attributes.get("gen_ai.operation.name", "chat")) if decides else otlp.STEP,
        "target": otlp.target(attributes),
    }
    payload = {"event": event, "attributes": attributes, "body": otlp.plain(record.body)}
    return Report("model", fields, orjson.dumps(payload))
