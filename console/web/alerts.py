"""Alerts and their triage. Triage is an event in the chain, from which the store derives each state."""

import asyncio
from contextlib import suppress
from typing import Final

from aiohttp import web

from console.web.backend import BACKEND, Backend
from console.web.render import SESSION, Problem, link, page, redirect
from infra.store import Row
from schemas.alerts import SEVERITIES
from schemas.errors import CustomsError

PAGE_ROWS: Final = 50
MAX_PAGE: Final = 1_000_000
MAX_HISTORY: Final = 50
# How long an action waits for its events to reach the store, so that the next page shows them.
SETTLE_SECONDS: Final = 5

STATES: Final = ("open", "acknowledged", "resolved")
ACTIONS: Final = ("acknowledge", "resolve", "reopen")

routes = web.RouteTableDef()


@routes.get("/alerts")
async def list_alerts(request: web.Request) -> web.Response:
    backend, query = request.app[BACKEND], request.query
    chosen = {name: query[name] for name in ("severity", "rule", "agent", "person") if query.get(name)}
    state, number = query.get("state") or "open", query.get("page", "1")
    if state not in STATES or not (number.isdecimal() and len(number) < len(str(MAX_PAGE)) and int(number)):
        raise Problem(400, "There is no such list of alerts")
    condition = " AND ".join(f"{name} = {{{name}:String}}" for name in chosen) or "1"
    counts, rows = await asyncio.gather(
        backend.query(
            f"SELECT state, count() AS size FROM triaged_alerts WHERE {condition} GROUP BY ALL", **chosen
        ),
        backend.query(
            f"""SELECT * FROM triaged_alerts WHERE {condition} AND state = {{state:String}}
            ORDER BY indexOf({{severities:Array(String)}}, toString(severity)) DESC, latest DESC, id
            LIMIT {PAGE_ROWS + 1} OFFSET {(int(number) - 1) * PAGE_ROWS}""",
            **chosen,
            state=state,
            severities=list(SEVERITIES),
        ),
    )
    return page(
        request,
        "alerts",
        rows=rows[:PAGE_ROWS],
        chosen=chosen,
        state=state,
        counts=dict.fromkeys(STATES, 0) | {row["state"]: row["size"] for row in counts},
        severities=SEVERITIES[::-1],
        following=len(rows) > PAGE_ROWS and link("/alerts", chosen, state=state, page=int(number) + 1),
    )


@routes.get("/alerts/{id}")
async def one_alert(request: web.Request) -> web.Response:
    backend, alert_id = request.app[BACKEND], request.match_info["id"]
    found, taken = await asyncio.gather(
        backend.query("SELECT * FROM triaged_alerts WHERE id = {id:String}", id=alert_id),
        history(backend, alert=alert_id),
    )
    if not found:
        raise Problem(404, "No alert has this id")
    suspended = found[0]["agent"] in (await backend.review()).suspensions()
    ids = found[0]["call_ids"]
    calls = await backend.query("SELECT * FROM calls WHERE call_id IN {ids:Array(String)}", ids=ids)
    evidence = dict.fromkeys(ids) | {call["call_id"]: call for call in calls}
    return page(request, "alert", alert=found[0], evidence=evidence, history=taken, suspended=suspended)


@routes.post("/alerts")
async def triage(request: web.Request) -> web.Response:
    backend, form = request.app[BACKEND], await request.post()
    action, note = str(form.get("action")), str(form.get("reason", ""))
    if action not in ACTIONS:
        raise Problem(400, "There is no such action", f"Choose one of {', '.join(ACTIONS)}.")
    asked = [str(value) for value in form.getall("id", [])][:PAGE_ROWS]
    known = await backend.query("SELECT DISTINCT id FROM alerts WHERE id IN {ids:Array(String)}", ids=asked)
    if not (ids := [row["id"] for row in known]):
        raise Problem(400, "No alert was chosen", "Go back, and tick at least one.")

    async def recorded() -> int:
        sql = "SELECT count() AS size FROM actions WHERE alert IN {ids:Array(String)}"
        return int((await backend.query(sql, ids=ids))[0]["size"])

    review, person, expected = await backend.review(), request[SESSION].person, await recorded() + len(ids)
    await asyncio.gather(*(review.record(action, person, note, detail={"alert": id_}) for id_ in ids))
    done = "queued"
    with suppress(TimeoutError, CustomsError):
        async with asyncio.timeout(SETTLE_SECONDS):
            while await recorded() < expected:
                await asyncio.sleep(0.1)
        done = action
    back = f"/alerts/{ids[0]}" if form.get("stay") else "/alerts"
    return redirect(link(back, request.query, done=done))


async def history(backend: Backend, **equal: str) -> list[Row]:
    """The latest actions whose columns have these values."""
    condition = " AND ".join(f"{name} = {{{name}:String}}" for name in equal)
    sql = f"SELECT * FROM actions WHERE {condition} ORDER BY time DESC LIMIT {MAX_HISTORY}"
    return await backend.query(sql, **equal)
