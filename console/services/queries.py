"""The questions that the commands and the web console ask of the store."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, Final

import orjson

from infra.store import Row, Store
from schemas.chain import GENESIS
from schemas.config.detection import Deep

if TYPE_CHECKING:
    from detectors.deep import DeepScanner

PAGE_CALLS: Final = 50_000
MAX_CALL_EVENTS: Final = 500
MAX_SIGHTINGS: Final = 10_000

CSV_COLUMNS: Final = (
    *("call_id", "time", "person", "issuer", "agent", "server", "method", "target"),
    *("argument_classes", "result_classes", "deep_classes", "classified"),
    *("decision", "step", "rule", "reason", "outcome", "status", "duration_us"),
    *("protocol_version", "policy_version", "trace_id", "chain", "seq", "prev_hash", "hash"),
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
    """Which calls. Each field but the first four must equal the column of its name. Times are inclusive."""

    since: datetime | None = None
    until: datetime | None = None
    cls: str | None = None  # a class found in either direction, by either tier
    direction: str | None = None  # where something was found: one of DIRECTIONS
    call_id: str | None = None
    person: str | None = None
    agent: str | None = None
    route: str | None = None
    server: str | None = None
    method: str | None = None
    target: str | None = None
    decision: str | None = None
    rule: str | None = None
    outcome: str | None = None
    trace_id: str | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        given = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {
            name: microseconds(value) if isinstance(value, datetime) else value
            for name, value in given
            if value is not None
        }

    @property
    def sql(self) -> str:
        """A condition on the `calls` view. Its values are in `parameters`."""
        columns = [DIRECTIONS[self.direction]] if self.direction else list(DIRECTIONS.values())
        special = {
            "since": "time >= fromUnixTimestamp64Micro({since:Int64})",
            "until": "time <= fromUnixTimestamp64Micro({until:Int64})",
            "cls": "(" + " OR ".join(f"has({column}, {{cls:String}})" for column in columns) + ")",
            "direction": f"notEmpty({columns[0]})",
        }
        conditions = (special.get(name, f"{name} = {{{name}:String}}") for name in self.parameters)
        return " AND ".join(conditions) or "1"


def calls(store: Store, which: Filter, limit: int | None = None) -> Iterator[Row]:
    """Audit rows, oldest first, in bounded memory. With a limit, the most recent ones."""
    surplus = 0
    if limit is not None:
        which = _narrowed(store, which, limit)
        surplus = max(0, count(store, which) - limit)
    starts = store.query(
        f"""SELECT min(second) AS start FROM (
            SELECT second, sum(size) OVER (ORDER BY second) AS total FROM (
                SELECT toStartOfSecond(time) AS second, count() AS size
                FROM calls WHERE {which.sql} GROUP BY second)
        ) GROUP BY intDiv(total, {PAGE_CALLS}) ORDER BY start""",
        which.parameters,
    )
    bounds = [row["start"] for row in starts[1:]]
    pages = zip([which.since, *bounds], [*(bound - _TICK for bound in bounds), which.until], strict=True)
    rows = (
        row for since, until in pages for row in _audit_rows(store, replace(which, since=since, until=until))
    )
    return itertools.islice(rows, surplus, None)


def count(store: Store, which: Filter) -> int:
    return int(store.value(f"SELECT count() FROM calls WHERE {which.sql}", which.parameters))


def page(store: Store, which: Filter, limit: int, before: tuple[datetime, str] | None = None) -> list[Row]:
    """Rows of the `calls` view, newest first. `before` is the last page's last (time, call_id)."""
    condition, cursor = "1", {}
    if before:
        which = replace(which, until=min(which.until or before[0], before[0]))
        condition = "(time < fromUnixTimestamp64Micro({at:Int64}) OR call_id < {after:String})"
        cursor = {"at": microseconds(before[0]), "after": before[1]}
    end = which.until or datetime.now(UTC)
    recent = [replace(which, since=end - span) for span in _LOOK_BACK if end - (which.since or _EPOCH) > span]
    for attempt in (*recent, which):
        narrow = _narrowed(store, attempt, limit, condition, cursor)
        query = f"""SELECT * FROM calls WHERE {narrow.sql} AND {condition}
            ORDER BY time DESC, call_id DESC LIMIT {limit:d}"""
        if len(rows := store.query(query, narrow.parameters | cursor)) == limit:
            break
    return rows


def call(store: Store, call_id: str) -> Row | None:
    """One audit row."""
    return next(iter(_audit_rows(store, Filter(call_id=call_id))), None)


def _narrowed(
    store: Store, which: Filter, limit: int, condition: str = "1", values: Row | None = None
) -> Filter:
    """The same filter, over the times of its newest calls. Finding those reads only the filter's columns."""
    [span] = store.query(
        f"""SELECT min(time) AS since, max(time) AS until FROM (
            SELECT time FROM calls WHERE {which.sql} AND {condition} ORDER BY time DESC LIMIT {limit:d})""",
        which.parameters | (values or {}),
    )
    return replace(which, **span)  # with no such calls, the span is the first instant of 1970


def _audit_rows(store: Store, which: Filter) -> list[Row]:
    """Rows of the `calls` view, with the link of each call's first event and how far the deep tier got."""
    chosen, values = f"calls WHERE {which.sql}", which.parameters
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
    return rows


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
    deep = {event["n"]: event["findings"] for event in shown if event["kind"] == "deep"}
    for event in shown:
        text = event["payload"]
        if text and room and event["kind"] in _TRAFFIC:
            text = _scanned(masked(text, deep.get(event["n"], ())))
        event["payload"], event["shortened"] = text[:room], len(text) > room
        room -= len(event["payload"])
    return shown


@cache
def _built_in_scanner() -> "DeepScanner":
    from detectors.deep import DeepScanner

    return DeepScanner(Deep(pretrained=False))


def _scanned(payload: str) -> str:
    """The payload with names masked: the deep tier may be behind or have read only part, and skips spans."""
    from detectors import marker, splice

    raw = payload.encode()
    return splice(raw, ((found, marker(found.cls)) for found in _built_in_scanner().scan_json(raw))).decode()


def masked(payload: str, deep_findings: Iterable[Row]) -> str:
    from detectors import marker

    spans = sorted(
        (start, -end, found["cls"]) for found in deep_findings for start, end in found.get("spans", ())
    )
    pieces, done = [], 0
    for start, negated_end, cls in spans:
        if -negated_end > done:
            pieces += [payload[done:start], marker(cls)]
            done = -negated_end
    return "".join([*pieces, payload[done:]])


def _object(text: str) -> Row:
    try:
        return dict(orjson.loads(text))
    except (ValueError, TypeError):
        return {}  # damage, which verification reports


def lineage(
    store: Store, person: str, since: datetime | None = None, until: datetime | None = None
) -> Iterator[Row]:
    """Rows of the `lineage` view: one person's calls in time order, each with the decision behind it."""
    which = Filter(since, until, person=person)
    query = f"SELECT * FROM lineage_of(person = {{person:String}}) WHERE {which.sql} ORDER BY time, call_id"
    return store.stream(query, which.parameters)


def flows(store: Store, fingerprint_keys: Iterable[bytes], value: str, which: Filter) -> list[Row]:
    """The most recent sightings of a value, in time order. The value itself never reaches the store.

    Each has its call's columns, `direction` (`sent` or `returned`), `class` and `action`. One that was sent
    also has `from_call`, `from_route` and `from_target`: where the same person last got the value.
    """
    from detectors import fingerprint

    rows = store.query(
        f"""WITH
            sightings AS (
                SELECT DISTINCT chain, seq, class, action, call_id FROM fingerprints
                WHERE fingerprint IN (SELECT toFixedString(unhex(arrayJoin({{prints:Array(String)}})), 8))),
            holders AS (
                SELECT chain, seq, multiIf(
                    kind = 'findings', JSONExtractString(record, 'step') = 'arguments',
                    kind = 'deep', JSONExtractUInt(record, 'n') = 0,
                    kind = 'call') AS sent
                FROM records WHERE (chain, seq) IN (SELECT chain, seq FROM sightings))
        SELECT DISTINCT
            c.call_id AS call_id, time, person, agent, route, server, method, target, decision, outcome,
            if(sent, 'sent', 'returned') AS direction, class, action
        FROM (SELECT call_id, sent, class, action FROM holders JOIN sightings USING (chain, seq)) AS seen
        JOIN (SELECT * FROM calls WHERE call_id IN (SELECT call_id FROM sightings) AND {which.sql}) AS c
            ON c.call_id = seen.call_id
        ORDER BY time DESC, call_id DESC, direction, class, action LIMIT {MAX_SIGHTINGS}""",
        which.parameters | {"prints": [fingerprint(key, value) for key in fingerprint_keys]},
    )
    sources: dict[str, Row] = {}
    for row in reversed(rows):
        source = sources.get(row["person"], {}) if row["direction"] == "sent" else {}
        row.update({f"from_{name}": source.get(name, "") for name in ("route", "target")})
        row["from_call"] = source.get("call_id", "")
        if row["direction"] == "returned":
            sources[row["person"]] = row
    return rows[::-1]
