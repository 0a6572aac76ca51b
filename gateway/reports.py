"""Endpoints where a verified caller adds to the record. A token for any route will do."""

import asyncio
import importlib
from typing import Any, NamedTuple

from aiohttp import web

from gateway.identity.secret import NO_SECRET, Secret
from gateway.identity.verifier import require_person
from gateway.inspection import Inspection, Inspector
from gateway.intake import admit, check_headers, read_body
from gateway.lanes import LARGE_BYTES, by_size
from gateway.policy import Clearance
from gateway.refusal import Refusal
from gateway.state import Setup
from gateway.upstream import JSON, media_type
from schemas.events import EventKind

# Each module has `read(body, media_type) -> Iterable[Report]`, and is imported on first use.
READERS = {"/v1/traces": "gateway.spans", "/v1/launches": "gateway.launches"}

Masked = tuple[EventKind, dict[str, Any], Inspection]


class Report(NamedTuple):
    kind: EventKind
    fields: dict[str, Any]  # of its record; `method`, `target` and `reason` are masked here
    payload: bytes  # JSON


def masked(report: Report, inspector: Inspector, who: dict[str, str], token: Secret = NO_SECRET) -> Masked:
    texts = report.fields.keys() & {"method", "target", "reason"}
    quoted = {name: inspector.quote(token.scrub_text(report.fields[name])) for name in texts}
    inspection = inspector.inspect(token.scrub(report.payload), {}, "result", Clearance({}, ""))
    return report.kind, report.fields | quoted | who, inspection


async def accept(
    setup: Setup, reader: str, request: web.BaseRequest, headers: dict[str, str]
) -> web.Response:
    check_headers(request, headers, setup)
    token = await setup.verifier.verify(headers.get("authorization"), setup.audiences)
    principal, inspector = token.principal, setup.inspector
    require_person(principal)
    if not any(principal.agent in route.agents for route in setup.config.routes.values()):
        raise Refusal("agent.denied", f"the agent {principal.agent} is not named by any route", status=403)
    admit(request, setup)
    body, kind = await read_body(request, setup.limits), media_type(headers.get("content-type", ""))
    who = {"person": principal.person, "issuer": principal.issuer, "agent": principal.agent}

    def read() -> list[Masked]:
        reports = importlib.import_module(reader).read(body, kind)
        return [masked(report, inspector, who, token.secret) for report in reports]

    events = await by_size(max(len(body), LARGE_BYTES), read)  # never inline: the first report imports
    await asyncio.gather(*(setup.services.recorder.event(*event) for event in events))
    return (
        web.Response(body=b"{}", content_type=JSON)
        if kind == JSON
        else web.Response(content_type="application/x-protobuf")
    )
