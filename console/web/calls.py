"""The list of calls, its export, and one call's page."""

import codecs
import itertools
from typing import Final, get_args

from aiohttp import web

from console.output import csv_lines
from console.services import alerts, queries
from console.services.queries import Filter
from console.web.backend import BACKEND
from console.web.filters import form_values, given_time, read_filter
from console.web.render import Problem, link, page
from console.web.steps import steps
from console.web.tools import review_link
from infra.store import Store
from schemas.classes import CLASSES, MEDIA
from schemas.events import STRENGTH, Outcome

PAGE_ROWS: Final = 50
CSV_BATCH_ROWS: Final = 2000
MAX_SHOWN_CHARACTERS: Final = 512 * 1024  # of all the payloads on one page
MAX_DECISIONS: Final = 20

routes = web.RouteTableDef()


@routes.get("/calls")
async def list_calls(request: web.Request) -> web.Response:
    backend, query = request.app[BACKEND], request.query
    choices = {
        "decision": STRENGTH,
        "route": backend.config.routes,
        "cls": (*CLASSES, MEDIA, *backend.config.classes),
        "outcome": (*get_args(Outcome), "unknown"),
    }
    values = await form_values(request, "calls", fields=vars(Filter()), choices=choices)
    which, at = read_filter(query), given_time(query, "at")
    rows = await backend.store.ask(queries.page, which, PAGE_ROWS + 1, at and (at, query.get("before", "")))
    last = rows[PAGE_ROWS - 1] if len(rows) > PAGE_ROWS else None
    total = None if last or at else len(rows)
    if total is None and which.since:
        total = await backend.store.ask(queries.count, which)
    older = last and link("/calls", values["chosen"], at=last["time"], before=last["call_id"])
    return page(request, "calls", rows=rows[:PAGE_ROWS], older=older, total=total, **values)


@routes.get("/calls.csv", allow_head=False)
async def export(request: web.Request) -> web.StreamResponse:
    backend = request.app[BACKEND]
    lines = csv_lines(await backend.store.ask(queries.calls, read_filter(request.query)), queries.CSV_COLUMNS)

    def following(_: Store) -> bytes:
        return "".join(itertools.islice(lines, CSV_BATCH_ROWS)).encode()

    # Without the byte-order mark, spreadsheets read the file in a legacy encoding.
    batch = codecs.BOM_UTF8 + await backend.store.ask(following)
    response = web.StreamResponse(headers={"Content-Disposition": 'attachment; filename="calls.csv"'})
    response.content_type, response.charset = "text/csv", "utf-8"
    await response.prepare(request)
    while batch:
        await response.write(batch)
        batch = await backend.store.ask(following)
    return response


@routes.get("/calls/{id}")
async def one_call(request: web.Request) -> web.Response:
    backend, call_id = request.app[BACKEND], request.match_info["id"]
    events = await backend.store.ask(queries.call_events, call_id, MAX_SHOWN_CHARACTERS)
    if not events:
        raise Problem(404, "No call has this id", "It may have expired, or not have reached the store yet.")
    call = await backend.store.ask(queries.call, call_id)
    approval = events[0].get("approval")
    is_tool = call and call["method"] == "tools/call"
    return page(
        request,
        "call",
        call_id=call_id,
        call=call,
        events=events,
        history=approval and await backend.store.ask(alerts.history, MAX_DECISIONS, {"approval": [approval]}),
        most=MAX_DECISIONS,
        steps=call and list(steps(call, events)),
        tool=call and is_tool and await review_link(request, call["route"], call["target"]),
        suspended=(await backend.review()).suspensions(),
    )
