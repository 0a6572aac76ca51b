"""Verifies, masks and records a report. A token for any route will do."""

import asyncio
import importlib
from dataclasses import replace
from typing import Any

from gateway import threads
from gateway.client import Client
from gateway.exchange.answers import Answer
from gateway.exchange.authorization import certain_refusal, refused_by_all
from gateway.identity.verifier import Token
from gateway.protocol.jsontext import has_more_values
from gateway.protocol.messages import JSON, media_type
from gateway.refusal import over_limit
from gateway.registry import Registry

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
    await _admit(registry, token)
    client.hold.person = principal.owner
    body = await client.read(lambda: None, "report_bytes")
    content_type = media_type(client.headers.get("content-type", ""))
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


async def _admit(registry: Registry, token: Token) -> None:
    """Raises unless some route would hear a call from this caller. Reports have allowances of their own."""
    principal, snapshot, controls = token.principal, registry.in_force.snapshot, registry.control.get
    if refusal := refused_by_all(snapshot.routes.values(), token, controls):
        raise replace(refusal)
    doors = [door for door in snapshot.doors.values() if not door.audiences.isdisjoint(token.audiences)]
    for route in {each.name: each for door in doors for each in door.members.values() or [door]}.values():
        if not certain_refusal(route, token, controls):
            limits = permit.rate_limits if (permit := route.policy.agent(principal).find("", "")) else []
            await registry.rates.admit(
                [(f"{key}, for reports", limit) for key, limit in limits], principal, ""
            )
