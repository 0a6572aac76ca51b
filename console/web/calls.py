"""The list of calls, its export, and one call's page."""

import itertools
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Final, get_args

from aiohttp import web

from console.output import csv_lines
from console.services import queries
from console.services.queries import Filter
from console.web.backend import BACKEND
from console.web.render import Problem, given_time, link, page
from infra.store import Row, Store
from schemas.classes import CLASSES, MEDIA
from schemas.events import STRENGTH, Outcome, Step

PAGE_ROWS: Final = 50
CSV_BATCH_ROWS: Final = 2000
MAX_SHOWN_CHARACTERS: Final = 512 * 1024  # of all the payloads on one page

routes = web.RouteTableDef()


def _filter(query: Mapping[str, str]) -> Filter:
    given: dict[str, Any] = {field.name: query.get(field.name) or None for field in fields(Filter)}
    given |= {name: given_time(query, name) for name in ("since", "until")}
    for name, known in (("decision", STRENGTH), ("direction", queries.DIRECTIONS)):
        if given[name] not in (None, *known):
            raise Problem(400, f"There is no such {name}", f"Choose one of {', '.join(known)}.")
    return Filter(**given)


@routes.get("/calls")
async def list_calls(request: web.Request) -> web.Response:
    backend, query = request.app[BACKEND], request.query
    which, at = _filter(query), given_time(query, "at")
    rows = await backend.ask(queries.page, which, PAGE_ROWS + 1, at and (at, query.get("before", "")))
    chosen = {field.name: query[field.name] for field in fields(Filter) if query.get(field.name)}
    last = rows[PAGE_ROWS - 1] if len(rows) > PAGE_ROWS else None
    total = None if last or at else len(rows)
    if total is None and which.since:
        total = await backend.ask(queries.count, which)
    return page(
        request,
        "calls",
        rows=rows[:PAGE_ROWS],
        chosen=chosen,
        older=last and link("/calls", chosen, at=last["time"], before=last["call_id"]),
        total=total,
        choices={
            "decision": STRENGTH,
            "route": backend.config.routes,
            "cls": (*CLASSES, MEDIA, *backend.config.classes),
            "outcome": (*get_args(Outcome), "unknown"),
        },
    )


@routes.get("/calls.csv", allow_head=False)
async def export(request: web.Request) -> web.StreamResponse:
    backend = request.app[BACKEND]
    lines = csv_lines(await backend.ask(queries.calls, _filter(request.query)), queries.CSV_COLUMNS)

    def following(_: Store) -> bytes:
        return "".join(itertools.islice(lines, CSV_BATCH_ROWS)).encode()

    batch = await backend.ask(following)
    response = web.StreamResponse(headers={"Content-Disposition": 'attachment; filename="calls.csv"'})
    response.content_type, response.charset = "text/csv", "utf-8"
    await response.prepare(request)
    while batch:
        await response.write(batch)
        batch = await backend.ask(following)
    return response


@routes.get("/calls/{id}")
async def one_call(request: web.Request) -> web.Response:
    backend, call_id = request.app[BACKEND], request.match_info["id"]
    events = await backend.ask(queries.call_events, call_id, MAX_SHOWN_CHARACTERS)
    if not events:
        raise Problem(404, "No call has this id", "It may have expired, or not have reached the store yet.")
    call = await backend.ask(queries.call, call_id)
    steps = call and _steps(call, events)
    return page(request, "call", call_id=call_id, call=call, events=events, steps=steps)


def _steps(call: Row, events: list[Row]) -> list[Row]:
    """A row for each of the six decisions. One that left no record passed, unless an earlier one refused."""
    first = events[0]
    usual = {
        "version": call["protocol_version"] and f"Declared {call['protocol_version']}",
        "identity": f"{call['agent']} acts for {call['person']}, says {call['issuer']}",
        "authorization": first.get("grant") and f"Granted by {first['grant']}",
        "arguments": _found(call["argument_classes"]),
        "results": _found(call["result_classes"]),
    }
    steps, stopped = [], False
    for name in get_args(Step):
        spoken = [event for event in events if event.get("step") == name and event["kind"] != "findings"]
        said = max(spoken, key=lambda event: STRENGTH.get(event.get("decision", "pass"), 0), default={})
        step = {"name": name, "decision": said.get("decision", "pass"), "rule": said.get("rule")}
        step["text"] = said.get("reason") or usual.get(name)
        if name == "audit" and not said:
            step |= {"decision": "recorded", "text": f"Chained at position {call['seq']:,}"}
        elif stopped and not said:
            step |= {"decision": "skipped", "text": "Not reached"}
        elif name == "results" and not said and call["outcome"] == "unknown":
            step |= {"decision": "unknown", "text": "No closing event has been recorded"}
        stopped |= step["decision"] == "block"
        steps.append(step)
    return steps


def _found(classes: list[str]) -> str:
    return f"Found, and allowed: {', '.join(classes)}" if classes else "Nothing found"
