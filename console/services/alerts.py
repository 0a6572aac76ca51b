"""Alerts and their triage. Triage is an event in the chain, from which the store derives each state."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Final, NamedTuple

from console.services.async_store import AsyncStore
from console.services.masking import without_names
from console.services.queries import Condition, Filter, microseconds
from console.services.review import Review
from infra.store import Row, Store
from schemas.alerts import SEVERITIES
from schemas.errors import CustomsError

# Each action, and the state that it leads to.
ACTIONS: Final = {"reopen": "open", "acknowledge": "acknowledged", "resolve": "resolved"}
# How long an action waits for its events to reach the store, so that the next page shows them.
SETTLE_SECONDS: Final = 5

# How to find the calls of the rules that are not a refusal's own.
_CALLS_OF: Final[dict[str, dict[str, str]]] = {
    "finding.injection": {"cls": "injection"},
    "finding.secret": {"cls": "secret"},
    "finding.masked": {"decision": "redact"},
    "deep.missed": {"direction": "deep"},
    "flow": {"direction": "arguments"},
    "trifecta": {"route": "", "target": ""},
}


class Seen(NamedTuple):
    """What a page showed of an alert: its count, and the times of its latest event and action."""

    events: int
    latest: int
    action: int

    @classmethod
    def of(cls, alert: Row) -> "Seen":
        return cls(alert["count"], microseconds(alert["latest"]), microseconds(alert["taken_at"]))


def listed(store: Store, which: Filter, severity: str, state: str, rows: slice) -> tuple[Row, list[Row]]:
    """How many alerts of at least this severity are in each state, and some in one, the gravest first."""
    where = Condition.of(store, which)
    rank = "indexOf({severities:Array(String)}, toString(severity))"
    source = f"FROM triaged_alerts WHERE {where.sql} AND {rank} > {SEVERITIES.index(severity)}"
    values = where.values | {"state": state, "severities": list(SEVERITIES)}
    counts = store.query(f"SELECT state, count() AS size {source} GROUP BY state", values)
    order = f"ORDER BY {rank} DESC, latest DESC, id LIMIT {rows.start:d}, {rows.stop - rows.start:d}"
    found = store.query(f"SELECT * {source} AND state = {{state:String}} {order}", values)
    return {row["state"]: row["size"] for row in counts}, list(map(without_names, found))


def by_id(store: Store, ids: list[str]) -> list[Row]:
    """The alerts with these ids. The id of a recurrence gives the alert that it reopened."""
    query = "SELECT * FROM triaged_alerts WHERE hasAny(ids, {ids:Array(String)})"
    return list(map(without_names, store.query(query, {"ids": ids})))


def evidence(store: Store, alert: Row) -> tuple[dict[str, Row | None], Row]:
    """The calls that an alert names, by id, and the fields of a filter that finds all of its calls."""
    found = store.query(
        "SELECT * FROM calls WHERE call_id IN {ids:Array(String)}", {"ids": alert["call_ids"]}
    )
    # An alert's times are those of events, cut to the millisecond, and a call's is its arrival.
    times = [alert["time"], *(call["time"] for call in found)]
    which = {"since": min(times), "until": alert["latest"] + timedelta(milliseconds=1)}
    which |= {name: alert[name] for name in ("person", "agent", "route")}
    which["target"] = alert["target"] if alert["agent"] and "[CUSTOMS-" not in alert["target"] else ""
    which |= _CALLS_OF.get(alert["rule"], {"rule": alert["rule"]})
    calls = dict.fromkeys(alert["call_ids"]) | {call["call_id"]: without_names(call) for call in found}
    return calls, which if found else {}


def history(store: Store, limit: int, equal: Mapping[str, list[str]]) -> list[Row]:
    """The latest actions whose columns have one of these values."""
    condition = " AND ".join(f"{name} IN {{{name}:Array(String)}}" for name in equal)
    return store.query(f"SELECT * FROM actions WHERE {condition} ORDER BY time DESC LIMIT {limit:d}", equal)


async def triage(
    store: AsyncStore, review: Review, action: str, by: str, note: str, shown: Mapping[str, Seen | None]
) -> Counter[str]:
    """Acts on the alerts as their page showed them, and counts what became of them.

    `done`: in the state asked for. `stale`: left alone, since someone else has acted. `recurred`: still open,
    for events that the page did not show. `queued`: recorded, and not yet in the store.
    """
    results: Counter[str] = Counter()
    taken: dict[str, str] = {}
    for alert in await store.ask(by_id, list(shown)):
        now = Seen.of(alert)
        seen = shown.get(alert["id"]) or now
        if seen.action != now.action:
            results["done" if alert["state"] == ACTIONS[action] else "stale"] += 1
        else:
            detail = {"alert": alert["id"], "seen": seen._asdict()}
            taken[alert["id"]] = await review.record(action, by, note, detail=detail)
    with suppress(TimeoutError, CustomsError):
        stored = "SELECT DISTINCT call_id FROM records WHERE call_id IN {ids:Array(String)}"
        async with asyncio.timeout(SETTLE_SECONDS):
            while len(await store.query(stored, ids=list(taken.values()))) < len(taken):
                await asyncio.sleep(0.1)
        after = await store.ask(by_id, list(taken))
        return results + Counter("done" if it["state"] == ACTIONS[action] else "recurred" for it in after)
    return results + Counter(queued=len(taken))
