"""Recorded calls, with what their events say about them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import orjson

from infra.store import Row, Store
from schemas.classes import Direction

PAGE_CALLS = 2000
BATCH_BYTES = 8 * 1024 * 1024  # of payloads held at once

_CALLS = """
SELECT call_id, time, person, issuer, agent, route, method, target, protocol_version,
    decision, step, rule, outcome
FROM calls
WHERE call_id > {after:String} AND person != '' AND time >= {since:DateTime64(6, 'UTC')}
ORDER BY call_id LIMIT {count:UInt32}
"""
_BATCHES = f"""
SELECT min(call_id) AS first, max(call_id) AS last FROM (
    SELECT call_id, sum(sum(JSONExtractUInt(record, 'size'))) OVER (ORDER BY call_id) AS total
    FROM records WHERE call_id BETWEEN {{first:String}} AND {{last:String}} GROUP BY call_id
) GROUP BY intDiv(total, {BATCH_BYTES}) ORDER BY first
"""
_EVENTS = """
WITH page AS (
    SELECT chain, seq, call_id, kind, record FROM records
    WHERE call_id BETWEEN {first:String} AND {last:String} AND kind IN ('call', 'message', 'close')
)
SELECT call_id, kind, record, body FROM page
LEFT ANY JOIN (SELECT chain, seq, body FROM bodies WHERE (chain, seq) IN (SELECT chain, seq FROM page)) AS b
USING (chain, seq)
"""


@dataclass
class RecordedCall:
    row: Row
    found: dict[Direction, set[tuple[str, str]]] = field(default_factory=lambda: defaultdict(set))
    payloads: dict[Direction, list[str]] = field(default_factory=lambda: defaultdict(list))
    entitlements: dict[str, list[str]] = field(default_factory=dict)
    params: dict[str, Any] | None = None  # masked; None if the request was erased or stored cut
    erased: bool = False
    modified: bool = False
    unattended: bool = False
    approved: bool = False

    def add(self, kind: str, record: dict[str, Any], body: dict[str, Any]) -> None:
        direction: Direction = "arguments" if kind == "call" else "results"
        self.modified |= record.get("decision") == "modify"
        self.unattended |= record.get("unattended", False)
        self.approved |= "approved_by" in record
        if not body:
            self.erased |= "body" in record
            self.found[direction] |= {(cls, "") for cls in record.get("classes", ())}
            return
        self.found[direction] |= {(found["cls"], found["rule"]) for found in body.get("findings", ())}
        self.payloads[direction].append(body.get("payload", ""))
        if kind == "call":
            self.entitlements = body.get("entitlements", {})
            with suppress(ValueError):
                self.params = orjson.loads(body.get("payload", "")).get("params") or {}


def recorded_calls(store: Store, since: datetime | None) -> Iterator[RecordedCall]:
    """Those with a verified person, oldest first, a page at a time."""
    page = {"after": "", "since": since or datetime.fromtimestamp(0, UTC), "count": PAGE_CALLS}
    while calls := {row["call_id"]: RecordedCall(row) for row in store.stream(_CALLS, page)}:
        page["after"] = max(calls)
        for batch in store.query(_BATCHES, {"first": min(calls), "last": max(calls)}):
            for event in store.stream(_EVENTS, batch):
                if call := calls.get(event["call_id"]):
                    body = orjson.loads(event["body"] or "{}")
                    call.add(event["kind"], orjson.loads(event["record"]), body)
            yield from map(calls.pop, [call_id for call_id in calls if call_id <= batch["last"]])
