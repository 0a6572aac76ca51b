"""Verifies, masks and records a report. A token for any route will do."""

import asyncio
import importlib
from typing import Any

from gateway import threads
from gateway.exchange.answers import Answer
from gateway.protocol.jsontext import has_more_values
from gateway.protocol.messages import JSON, media_type
from gateway.refusal import over_limit
from gateway.registry import Registry
from gateway.relay import Client
from gateway.reports.admission import admit

# Each module has `read(body, media_type) -> Reading`, and is imported on first use.
READERS = {
    "/v1/traces": "gateway.reports.spans",
    "/v1/logs": "gateway.reports.logs",
    "/v1/launches": "gateway.reports.launches",
}


async def accept(registry: Registry, reader: str, client: Client) -> Answer:
    in_force, snapshot = registry.in_force, registry.in_force.snapshot
    client.check()
    token = await in_force.verifier.verify(client.headers.get("authorization"), snapshot.audiences)
    principal = token.principal
    await admit(registry, token)
    client.hold.person = principal.owner
    body, content_type = (
        await client.read(lambda: None, "report_bytes"),
        media_type(client.headers.get("content-type", "")),
    )
    if content_type == JSON and has_more_values(body, snapshot.limits.values):
        raise over_limit("values", snapshot.limits.values, "the report's count of values", 413)

    def read() -> tuple[list[Any], bytes]:
        reports, reply = importlib.import_module(reader).read(body, content_type)
        masked = [report.masked(snapshot.inspector, principal.fields, token.secret) for report in reports]
        return masked, reply

    # Never inline, since the first report imports its reader.
    events, reply = await threads.run(principal.owner, max(len(body), threads.MEDIUM_BYTES), read)
    await asyncio.gather(*(in_force.recorder.event(*event) for event in events))
    return Answer(200, reply, {"Content-Type": JSON if content_type == JSON else "application/x-protobuf"})
