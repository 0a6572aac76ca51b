"""Expiry: cuts each chain at its last checkpoint that is older than the retention period.

No reading of the clock is trusted alone. A cut needs a notice that has been on the record for a week, and a
clock that has kept pace with this process for an hour.

The expiry's event is in the log before anything is deleted. Every step can be repeated, and the records go
last, so an expiry that was interrupted is found and finished.
"""

from hashlib import sha256
from typing import Final

from infra.store import Row, Store, checkpoints
from processors.evidence.verifier import iso
from schemas import events
from schemas.alerts import Severity, pipeline_alert
from schemas.chain import DAY_US, Checkpoint, Signer, Trust
from schemas.clock import Clock
from schemas.log import Outgoing, Topic
from schemas.migrations import derivation

NOTICE_US: Final = 7 * DAY_US
LOOK_SECONDS: Final = 3600
MAX_DRIFT_SECONDS: Final = 60  # between two looks
MAX_FUTURE_IDS: Final = 2000

_NOTICES: Final = """
    SELECT JSONExtractInt(record, 'time') AS time, JSONExtractInt(record, 'detail', 'before') AS before
    FROM records WHERE kind = 'expiry' AND before AND time BETWEEN {since:Int64} AND {now:Int64}"""
# A checkpoint that a slow clock dated too early cannot take younger ones with it.
_CUTS: Final = """WITH toUnixTimestamp64Micro(time) AS at
    SELECT argMax(signed, (seq, -at)) AS signed FROM checkpoints
    JOIN (SELECT chain, min(seq) AS oldest FROM records GROUP BY chain) AS r USING chain
    JOIN (
        SELECT chain, minOrNullIf(seq, at > {limit:Int64} AND at <= {now:Int64}) AS young
        FROM checkpoints GROUP BY chain
    ) AS y USING chain
    WHERE at <= {limit:Int64} AND seq BETWEEN oldest AND ifNull(young, seq) GROUP BY chain"""


class Expiry:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._anchors: list[Checkpoint] = []  # their events are in the log
        self._days: int | None = None
        self._looked: tuple[float, float] | None = None  # by the monotonic clock, and by the wall's

    def tick(self, days: int | None, signer: Signer, trust: Trust) -> list[Outgoing]:
        if self._anchors:
            self._cut(self._anchors)
            self._anchors = []
        elapsed, seconds = self._clock.monotonic(), self._clock.time()
        last = self._looked if days == self._days else None
        if not days or (last and elapsed - last[0] < LOOK_SECONDS):
            return []
        now = int(seconds * 1e6)
        limit = now - days * DAY_US
        notices = self._store.query(_NOTICES, {"since": now - 2 * NOTICE_US, "now": now})
        outgoing = self._notice(notices, limit + NOTICE_US, now, trust)
        ripe = [each["before"] for each in notices if each["time"] <= now - NOTICE_US]
        if ripe and last and abs((seconds - last[1]) - (elapsed - last[0])) < MAX_DRIFT_SECONDS:
            cuts = self._old_enough(min(limit, max(ripe)), now, trust)
            self._anchors = [each.reissue(signer, role="anchor") for each in cuts]
        self._days, self._looked = days, (elapsed, seconds)
        return [*outgoing, *(self._event(anchor, now) for anchor in self._anchors)]

    def _notice(self, earlier: list[Row], before: int, now: int, trust: Trust) -> list[Outgoing]:
        """Once a day, says what will go in a week. It is urgent unless it just follows the last notice."""
        advance = before - max((each["before"] for each in earlier), default=0)
        if advance < DAY_US or not self._old_enough(before, now, trust):
            return []
        message = (
            f"Records from before {iso(before)[:10]} will be deleted from {iso(now + NOTICE_US)[:10]}. "
            "To keep them, correct this machine's clock, or raise evidence.retention_days."
        )
        fields = {"time": now, "rule": "expiry.announced", "reason": message, "detail": {"before": before}}
        severity: Severity = "informational" if advance < NOTICE_US else "high"
        return [
            Outgoing(Topic.EVENTS, "", events.encode(events.new_record("expiry", fields))),
            pipeline_alert(
                "expiry.announced", "Records will expire", message, before // DAY_US, severity=severity
            ),
        ]

    def _old_enough(self, limit: int, now: int, trust: Trust) -> list[Checkpoint]:
        found = []
        for row in self._store.query(_CUTS, {"limit": limit, "now": now}):
            try:
                checkpoint = Checkpoint.open(row["signed"], trust)
            except ValueError:
                continue  # verification reports it
            if checkpoint.time <= limit:
                found.append(checkpoint)
        return found

    def _event(self, anchor: Checkpoint, now: int) -> Outgoing:
        detail = {"chain": anchor.chain, "through": anchor.seq, "retention_days": self._days}
        record = events.new_record("expiry", {"time": now, "detail": detail})
        # The same id from every worker and every attempt.
        record["call"] = events.id_prefix(anchor.time) + sha256(anchor.link.encode()).hexdigest()[:20]
        return Outgoing(Topic.EVENTS, "", events.encode(record))

    def _cut(self, anchors: list[Checkpoint]) -> None:
        # These are our own signed values, so they may stand in SQL.
        expired = " OR ".join(f"(chain = '{each.chain}' AND seq <= {each.seq:d})" for each in anchors)
        store, signed = self._store, max(each.time for each in anchors)
        # A call may have events on both sides of the cut, so the derived rows of all calls as old as these
        # are made again. An id from the future is named alone, so that it does not take the rest with it.
        [values] = store.query(
            f"""SELECT currentDatabase() AS database, maxIf(call_id, call_id <= {{now:String}}) AS last,
                groupUniqArrayIf({MAX_FUTURE_IDS})(call_id, call_id > {{now:String}}) AS future
            FROM records WHERE {expired}""",
            {"now": events.id_prefix(signed + DAY_US)},
        )
        affected = "(call_id <= {last:String} OR call_id IN {future:Array(String)})"
        remaining = f"SELECT * FROM {{database:Identifier}}.records WHERE {affected} AND NOT ({expired})"
        checkpoints.save(store, anchors)
        for table in ("summaries", "classified"):
            store.command(f"ALTER TABLE {table} DELETE WHERE {affected}", values)
            store.command(f"INSERT INTO {table} WITH records AS ({remaining}) {derivation(table)}", values)
        store.command(f"ALTER TABLE alerts DELETE WHERE toUnixTimestamp64Micro(last_time) < {signed:d}")
        for table in ("fingerprints", "bodies", "records"):
            store.command(f"ALTER TABLE {table} DELETE WHERE {expired}")
        store.command(f"ALTER TABLE checkpoints DELETE WHERE {expired.replace('<=', '<')}")
