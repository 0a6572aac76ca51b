"""Expiry: cuts each chain at its last checkpoint that is older than the retention period.

The expiry's event is in the log before anything is deleted. Every step can be repeated, and the records go
last, so an expiry that was interrupted is found and finished.
"""

from hashlib import sha256
from typing import Final

from infra.store import Store, checkpoints
from schemas import events
from schemas.chain import DAY_US, Checkpoint, Signer, Trust
from schemas.log import Outgoing, Topic
from schemas.migrations import derivation

# Deleting rewrites the parts that it touches.
EXPIRE_EVERY_US: Final = DAY_US
MAX_FUTURE_IDS: Final = 2000


class Expiry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._days: int | None = None
        self._announced: list[Checkpoint] = []
        self._due = 0

    def tick(self, now: int, days: int | None, signer: Signer, trust: Trust) -> list[Outgoing]:
        if self._announced:
            self._cut(self._announced)
            self._announced = []
        if days and (now >= self._due or days != self._days):
            cuts = self._old_enough(now - days * DAY_US, trust)
            self._announced = [each.reissue(signer, role="anchor") for each in cuts]
            self._days, self._due = days, now + EXPIRE_EVERY_US
        return [self._event(anchor, now) for anchor in self._announced]

    def _old_enough(self, limit: int, trust: Trust) -> list[Checkpoint]:
        rows = self._store.query(
            """SELECT argMax(signed, (seq, -toUnixTimestamp64Micro(time))) AS signed
            FROM checkpoints
            JOIN (SELECT chain, min(seq) AS oldest FROM records GROUP BY chain) AS r USING chain
            WHERE toUnixTimestamp64Micro(time) <= {limit:Int64} AND seq >= oldest GROUP BY chain""",
            {"limit": limit},
        )
        found = []
        for row in rows:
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
