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


class Expiry:
    def __init__(self, store: Store, days: int | None) -> None:
        self._store, self._days = store, days
        self._announced: list[Checkpoint] = []
        self._due = 0

    def tick(self, now: int, signer: Signer, trust: Trust) -> list[Outgoing]:
        while self._announced:
            self._cut(self._announced[-1])
            self._announced.pop()
        if self._days and now >= self._due:
            cuts = self._old_enough(now - self._days * DAY_US, trust)
            self._announced = [each.reissue(signer, role="anchor") for each in cuts]
            self._due = now + EXPIRE_EVERY_US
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
        record["call"] = f"{anchor.time // 1000:012x}{sha256(anchor.link.encode()).hexdigest()[:20]}"
        return Outgoing(Topic.EVENTS, "", events.encode(record))

    def _cut(self, anchor: Checkpoint) -> None:
        store, expired = self._store, "chain = {chain:String} AND seq <= {seq:UInt64}"
        cut = {"chain": anchor.chain, "seq": anchor.seq, "database": store.value("SELECT currentDatabase()")}
        summarized = f"{expired} AND kind IN ('call', 'message', 'close', 'deep', 'model')"
        cut["last"] = store.value(f"SELECT max(call_id) FROM records WHERE {summarized}", cut)
        checkpoints.save(store, [anchor])
        calls = f"SELECT call_id FROM {{database:Identifier}}.records WHERE {summarized}"
        store.command(
            f"ALTER TABLE summaries DELETE WHERE call_id <= {{last:String}} AND call_id IN ({calls})", cut
        )
        # A call may have events on both sides of the cut.
        store.command(
            f"""INSERT INTO summaries WITH records AS (
                SELECT * FROM {{database:Identifier}}.records
                WHERE call_id <= {{last:String}} AND NOT ({expired})
            ) {derivation("summaries")}""",
            cut,
        )
        store.command(
            f"""ALTER TABLE classified DELETE WHERE call_id IN (
                SELECT call_id FROM {{database:Identifier}}.records
                WHERE {expired} AND kind = 'classified')""",
            cut,
        )
        for table in ("fingerprints", "bodies", "records"):
            store.command(f"ALTER TABLE {table} DELETE WHERE {expired}", cut)
        store.command(
            "ALTER TABLE checkpoints DELETE WHERE chain = {chain:String} AND seq < {seq:UInt64}", cut
        )
        store.command(
            "ALTER TABLE alerts DELETE WHERE toUnixTimestamp64Micro(last_time) < {time:Int64}",
            {"time": anchor.time},
        )
