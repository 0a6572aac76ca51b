"""The questions that the commands and the web console ask of the store."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Final

import orjson

from console.services import people
from console.services.masking import masked_payload, without_names
from infra.store import Row, Store
from schemas.chain import GENESIS

PAGE_CALLS: Final = 50_000
MAX_CALL_EVENTS: Final = 500

CSV_COLUMNS: Final = (
    *("call_id", "time", "person", "issuer", "agent", "server", "method", "target"),
    *("argument_classes", "result_classes", "deep_classes", "classified"),
    *("decision", "step", "rule", "reason", "outcome", "status", "duration_us"),
    *("protocol_version", "policy_version", "trace_id", "chain", "seq", "prev_hash", "hash", "unattended"),
    "server_version",
)
DIRECTIONS: Final = {"arguments": "argument_classes", "results": "result_classes", "deep": "deep_classes"}

_TRAFFIC: Final = ("call", "message", "close", "model")
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_TICK: Final = timedelta(microseconds=1)
# Most pages fill from the most recent calls, so those are searched first.
_LOOK_BACK: Final = (timedelta(hours=1), timedelta(days=2))


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _TICK


@dataclass(frozen=True)
class Filter:
    """Which calls. Times are inclusive. A field with no remark must equal its column, outer spaces apart."""

    since: datetime | None = None
    until: datetime | None = None
    cls: str | None = None  # a class found in either direction, by either tier
    direction: str | None = None  # where something was found: one of DIRECTIONS
    person: str | None = None  # an id or a display name, in any letter case
    call_id: str | None = None
    agent: str | None = None
    route: str | None = None
    server: str | None = None
    method: str | None = None
    target: str | None = None
    decision: str | None = None
    rule: str | None = None
    outcome: str | None = None
    trace_id: str | None = None
    approval: str | None = None


@dataclass(frozen=True)
class Condition:
    """A condition on a view's columns, and the values that it names."""

    sql: str
    values: Row

    @classmethod
    def of(cls, store: Store, which: Filter) -> "Condition":
        """The filter as a condition, with its person looked up."""
        columns = [DIRECTIONS[which.direction]] if which.direction else list(DIRECTIONS.values())
        special = {
            "cls": "(" + " OR ".join(f"hasAny({column}, {{cls:Array(String)}})" for column in columns) + ")",
            "direction": f"notEmpty({columns[0]})",
        }
        values = {name: [text, text.strip()] for name, text in vars(which).items() if isinstance(text, str)}
        if which.person:
            values["person"] = people.called(store, which.person) or [which.person, which.person.strip()]
        sql = " AND ".join(special.get(name, f"{name} IN {{{name}:Array(String)}}") for name in values)
        return cls(sql or "1", values).between(which.since, which.until)

    def between(self, since: datetime | None, until: datetime | None) -> "Condition":
        bounds = (
            f"time {sign} {_instant(moment)}" for sign, moment in ((">=", since), ("<=", until)) if moment
        )
        return Condition(" AND ".join([self.sql, *bounds]), self.values)


def _instant(moment: datetime) -> str:
    return f"fromUnixTimestamp64Micro(toInt64({microseconds(moment)}))"


def calls(store: Store, which: Filter, limit: int | None = None) -> Iterator[Row]:
    """Audit rows, oldest first, in bounded memory. With a limit, the most recent ones."""
    where, surplus = Condition.of(store, which), 0
    if limit is not None:
        where = _narrowed(store, where, limit)
        surplus = max(0, _count(store, where) - limit)
    starts = store.query(
        f"""SELECT min(second) AS start FROM (
            SELECT second, sum(size) OVER (ORDER BY second) AS total FROM (
                SELECT toStartOfSecond(time) AS second, count() AS size
                FROM calls WHERE {where.sql} GROUP BY second)
        ) GROUP BY intDiv(total, {PAGE_CALLS}) ORDER BY start""",
        where.values,
    )
    bounds = [row["start"] for row in starts[1:]]
    pages = zip([None, *bounds], [*(bound - _TICK for bound in bounds), None], strict=True)
    rows = (row for times in pages for row in _audit_rows(store, where.between(*times)))
    return itertools.islice(rows, surplus, None)


def count(store: Store, which: Filter) -> int:
    return _count(store, Condition.of(store, which))


def page(store: Store, which: Filter, limit: int, before: tuple[datetime, str] | None = None) -> list[Row]:
    """Rows of the `calls` view, newest first. `before` is the last page's last (time, call_id)."""
    where, end = Condition.of(store, which), before[0] if before else which.until or datetime.now(UTC)
    if before:
        earlier = f"{where.sql} AND (time < {_instant(end)} OR call_id < {{before:String}})"
        where = Condition(earlier, where.values | {"before": before[1]}).between(None, end)
    for since in (*(end - span for span in _LOOK_BACK if end - (which.since or _EPOCH) > span), None):
        narrow = _narrowed(store, where.between(since, None), limit)
        query = f"SELECT * FROM calls WHERE {narrow.sql} ORDER BY time DESC, call_id DESC LIMIT {limit:d}"
        if len(rows := store.query(query, narrow.values)) == limit:
            break
    return list(map(without_names, rows))


def call(store: Store, call_id: str) -> Row | None:
    """One audit row."""
    return next(iter(_audit_rows(store, Condition.of(store, Filter(call_id=call_id)))), None)


def _count(store: Store, where: Condition) -> int:
    return int(store.value(f"SELECT count() FROM calls WHERE {where.sql}", where.values))


def _narrowed(store: Store, where: Condition, limit: int) -> Condition:
    """The same condition, over the times of its newest calls. Finding those reads only its own columns."""
    [span] = store.query(
        f"""SELECT min(time) AS since, max(time) AS until FROM (
            SELECT time FROM calls WHERE {where.sql} ORDER BY time DESC LIMIT {limit:d})""",
        where.values,
    )
    return where.between(**span)  # with no such calls, the span is the first instant of 1970


def _audit_rows(store: Store, where: Condition) -> list[Row]:
    """Rows of the `calls` view, with the link of each call's first event and how far the deep tier got."""
    chosen, values = f"calls WHERE {where.sql}", where.values
    rows = store.query(f"SELECT * FROM {chosen} ORDER BY time, call_id", values)
    if not rows:
        return rows
    positions = f"(chain, seq) IN (SELECT chain, arrayJoin([seq, toUInt64(seq - 1)]) FROM {chosen})"
    links = {
        (chain, seq): link
        for block in store.blocks(
            f"""SELECT chain, seq, lower(hex(hash)) AS link FROM records WHERE {positions}
            UNION ALL
            SELECT chain, seq, JSONExtractString(JSONExtractString(signed, 'statement'), 'link')
            FROM checkpoints WHERE role = 'anchor'""",
            values,
        )
        for chain, seq, link in zip(*block.values(), strict=True)
    }
    ids = [row["call_id"] for row in rows]
    read = _read_by_deep_tier(store, chosen, values | {"lowest": min(ids), "highest": max(ids)})
    for row in rows:
        chain, seq, (some, every) = row["chain"], row["seq"], read.get(row["call_id"], (False, False))
        row["prev_hash"] = links.get((chain, seq - 1), GENESIS.hex())
        row["hash"] = links.get((chain, seq), "")
        cut = row.pop("deep_cut")
        row["classified"] = "full" if every and not cut else "partial" if some else "pending"
    return list(map(without_names, rows))


def _read_by_deep_tier(store: Store, chosen: str, values: Row) -> dict[str, tuple[bool, bool]]:
    """For each call, whether the deep tier has read some of its events, and whether it has read all."""
    found = store.blocks(
        f"""WITH theirs AS (
            SELECT call_id, toString(chain) AS chain, seq FROM records
            WHERE call_id BETWEEN {{lowest:String}} AND {{highest:String}}
                AND call_id IN (SELECT call_id FROM {chosen}) AND kind IN ('call', 'message', 'close'))
        SELECT call_id, max(seq < reach), min(seq < reach) FROM theirs
        ASOF LEFT JOIN (
            SELECT toString(c.chain) AS chain, r.first AS first,
                max(r.last + 1) OVER (PARTITION BY c.chain ORDER BY r.first) AS reach
            FROM classified AS r JOIN chains AS c ON c.source = r.source
            WHERE r.last >= (SELECT min(seq) FROM theirs) AND r.first <= (SELECT max(seq) FROM theirs)
        ) AS ranges ON theirs.chain = ranges.chain AND theirs.seq >= ranges.first
        GROUP BY call_id""",
        values,
    )
    return {id_: (some, every) for block in found for id_, some, every in zip(*block.values(), strict=True)}


def call_events(store: Store, call_id: str, room: int = sys.maxsize) -> list[Row]:
    """The first events of a call, a span or any other id, in order. This is the way to show a payload.

    Each is its record, with `chain`, `seq`, `hash`, `findings`, `erased` and `payload`, in which the deep
    tier's findings are masked too. The payloads share `room` characters; one that ran out is `shortened`.
    """
    theirs = f"""SELECT chain, seq, hash, n, kind, record FROM events WHERE call_id = {{call:String}}
        ORDER BY n, kind, chain, seq LIMIT 1 BY n, kind LIMIT {MAX_CALL_EVENTS}"""
    query = f"""WITH theirs AS ({theirs}) SELECT * FROM theirs LEFT ANY JOIN (
        SELECT chain, seq, body FROM bodies WHERE (chain, seq) IN (SELECT chain, seq FROM theirs)
    ) AS stored USING (chain, seq) ORDER BY n, kind"""
    shown = []
    for row in store.query(query, {"call": call_id}):
        record, stored = _object(row.pop("record")), row.pop("body")
        body = {"payload": "", "findings": []} | _object(stored)
        facts = {**record, **row, "erased": "body" in record and not stored}
        shown.append({**facts, "payload": body["payload"], "findings": body["findings"]})
    # At the limit, the last number's deep findings may have been left out.
    if len(shown) == MAX_CALL_EVENTS:
        shown = [event for event in shown if event["n"] != shown[-1]["n"]]
        shown[-1]["more_follow"] = True
    deep = {event["n"]: event["findings"] for event in shown if event["kind"] == "deep"}
    for event in shown:
        text = event["payload"]
        if text and room and event["kind"] in _TRAFFIC:
            text = masked_payload(text, deep.get(event["n"], ()), from_model=event["kind"] == "model")
        event["payload"], event["shortened"] = text[:room], len(text) > room
        room -= len(event["payload"])
    return [event if event["kind"] == "action" else without_names(event) for event in shown]


def _object(text: str) -> Row:
    try:
        return dict(orjson.loads(text))
    except (ValueError, TypeError):
        return {}  # damage, which verification reports
