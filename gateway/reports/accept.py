"""Verifies, masks and records a report. A token for any route will do."""

import asyncio
import importlib
from typing import Any

from gateway import threads
from gateway.exchange.answers import Answer
from gateway.exchange.authorization import check_suspension
from gateway.identity.verifier import require_person
from gateway.protocol.messages import JSON, media_type
from gateway.refusal import Refusal
from gateway.registry import Registry
from gateway.relay import Client

# Each module has `read(body, media_type) -> Iterable[Report]`, and is imported on first use.
READERS = {"/v1/traces": "gateway.reports.spans", "/v1/launches": "gateway.reports.launches"}


async def accept(registry: Registry, reader: str, client: Client) -> Answer:
    in_force, snapshot = registry.in_force, registry.in_force.snapshot
    client.check()
    token = await in_force.verifier.verify(client.headers.get("authorization"), snapshot.audiences)
    principal = token.principal
    require_person(principal)
    if not any(principal.agent in route.agents for route in snapshot.config.routes.values()):
        raise Refusal("agent.denied", f"the agent {principal.agent} is not named by any route", status=403)
    check_suspension(principal, registry.control.get)
    body, content_type = await client.read(None), media_type(client.headers.get("content-type", ""))

    def read() -> list[Any]:
        reports = importlib.import_module(reader).read(body, content_type)
        return [report.masked(snapshot.inspector, principal.fields, token.secret) for report in reports]

    # Never inline, since the first report imports its reader.
    events = await threads.run(max(len(body), threads.LARGE_BYTES), read)
    await asyncio.gather(*(in_force.recorder.event(*event) for event in events))
    if content_type == JSON:
        return Answer(200, b"{}", {"Content-Type": JSON})
    return Answer(200, b"", {"Content-Type": "application/x-protobuf"})
