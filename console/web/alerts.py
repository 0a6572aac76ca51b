"""The list of alerts, one alert's page, and triage."""

from contextlib import suppress
from typing import Final

from aiohttp import web

from console.services import alerts
from console.services.alerts import ACTIONS, Seen
from console.web.backend import BACKEND
from console.web.filters import form_values, read_filter
from console.web.render import SESSION, Problem, done, link, page
from console.web.tools import MAX_HISTORY, review_link
from schemas.alerts import SEVERITIES

PAGE_ROWS: Final = 50
MAX_PAGE: Final = 1_000_000

_FIELDS: Final = ("severity", "rule", "agent", "person")
_WARNINGS: Final = {
    "stale": "{} not changed: someone else has acted since the page showed it.",
    "recurred": "{} still open: it has recurred since the page showed it.",
    "queued": "{} recorded, and will show here once the processors have caught up.",
}

routes = web.RouteTableDef()


@routes.get("/alerts")
async def list_alerts(request: web.Request) -> web.Response:
    store, query = request.app[BACKEND].store, request.query
    state, number = query.get("state") or "open", query.get("page", "1")
    values = await form_values(request, "alerts", fields=_FIELDS, state=state, severities=SEVERITIES[::-1])
    chosen, severity = values["chosen"], query.get("severity", "").strip().lower() or SEVERITIES[0]
    paged = number.isdecimal() and len(number) < len(str(MAX_PAGE)) and int(number)
    if state not in ACTIONS.values() or severity not in SEVERITIES or not paged:
        raise Problem(400, "There is no such list of alerts")
    wanted = slice((paged - 1) * PAGE_ROWS, paged * PAGE_ROWS)
    counts, rows = await store.ask(alerts.listed, read_filter(chosen), severity, state, wanted)
    counts = dict.fromkeys(ACTIONS.values(), 0) | counts
    following = counts[state] > wanted.stop and link("/alerts", chosen, state=state, page=paged + 1)
    return page(request, "alerts", rows=rows, counts=counts, following=following, seen=Seen.of, **values)


@routes.get("/alerts/{id}")
async def one_alert(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    if not (found := await backend.store.ask(alerts.by_id, [request.match_info["id"]])):
        raise Problem(404, "No alert has this id", "It may have expired, or not have reached the store yet.")
    alert = found[0]
    evidence, all_calls = await backend.store.ask(alerts.evidence, alert)
    return page(
        request,
        "alert",
        alert=alert,
        seen=Seen.of,
        evidence=evidence,
        all_calls=all_calls and link("/calls", all_calls),
        tool=await review_link(request, alert["route"], alert["target"]),
        history=await backend.store.ask(alerts.history, MAX_HISTORY + 1, {"alert": alert["ids"]}),
        most=MAX_HISTORY,
        suspended=(await backend.review()).suspensions(),
    )


@routes.post("/alerts")
async def triage(request: web.Request) -> web.Response:
    backend, form = request.app[BACKEND], await request.post()
    action, note = str(form.get("action")), str(form.get("reason", ""))
    if action not in ACTIONS:
        raise Problem(400, "There is no such action", f"Choose one of {', '.join(ACTIONS)}.")
    shown: dict[str, Seen | None] = dict.fromkeys(map(str, form.getall("id", [])[:PAGE_ROWS]))
    for alert_id in shown:
        with suppress(KeyError, ValueError, TypeError):
            shown[alert_id] = Seen(*(int(part[:18]) for part in str(form[f"seen-{alert_id}"]).split()))
    review = await backend.review()
    async with backend.triaging:
        results = await alerts.triage(backend.store, review, action, request[SESSION].person, note, shown)
    if not results:
        raise Problem(400, "No alert was chosen", "Go back, and tick at least one.")
    warnings = [
        text.format("One alert is" if results[name] == 1 else f"{results[name]} alerts are")
        for name, text in _WARNINGS.items()
        if results[name]
    ]
    back = link(f"/alerts/{next(iter(shown))}" if form.get("stay") else "/alerts", request.query)
    text = {"reopen": "Reopened."}.get(action, f"{action.capitalize()}d.") if results["done"] else ""
    return done(
        request, back, text, " ".join([*warnings, "" if results["stale"] else review.caution(note)]).strip()
    )
