"""Writes a bundle's lines. It copies what the store holds, damage included: verifying is a separate step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from infra.store import Parameters, Store
from processors.evidence import reading
from schemas import events
from schemas.bundle import Header, digest_line, record_line
from schemas.chain import Checkpoint, Erasures, Signer, Trust

BODY_BLOCK_ROWS: Final = 256  # a body may be 900,000 bytes

_TIME: Final = "toUnixTimestamp64Micro(time)"
_ASKED: Final = """call_id >= {since:String} AND call_id < {until:String}
    AND ({everyone:Bool} OR person = {person:String})"""


@dataclass(frozen=True)
class Stretch:
    """Consecutive links, from a checkpoint (or the chain's beginning) to a checkpoint."""

    start: Checkpoint | None
    end: Checkpoint


class Export:
    def __init__(
        self,
        store: Store,
        trust: Trust,
        *,
        since: int | None = None,
        until: int | None = None,
        person: str | None = None,
        bodies: bool = True,
    ) -> None:
        self._store, self._trust, self._erasures = store, trust, Erasures()
        self._newest = reading.newest_checkpoints(store, trust)
        self._asked = {
            "since": "" if since is None else events.id_prefix(since),
            "until": "g" if until is None else events.id_prefix(until + 1000),
            "everyone": person is None,
            "person": person or "",
        }
        self.header = Header(events.now(), since, until, person, bodies, {})
        self._plans: dict[str, tuple[list[Stretch], str]] = {}
        for chain, newest in self._newest.items():
            stretches, shown, promise = (
                self._plan_range(newest) if person is None else self._plan_person(newest)
            )
            if stretches:
                self._plans[chain] = stretches, shown
                end = stretches[-1].end.seq
                self.header.chains[chain] = {"source": newest.source, "end": end, **promise}

    def lines(self, signer: Signer) -> Iterator[bytes]:
        yield self.header.line(signer)
        told: set[str] = set()
        for stretches, shown in self._plans.values():
            for stretch in stretches:
                yield from self._stretch(stretch, shown, told)

    def _plan_range(self, newest: Checkpoint) -> tuple[list[Stretch], str, dict[str, int]]:
        """Every record from the range's first to its last, and digests out to the checkpoints around them."""
        since, until = self.header.since, self.header.until
        start = reading.anchor(self._store, newest.chain, self._trust)
        oldest = start.seq + 1 if start else newest.first
        within = {"chain": newest.chain, "low": oldest, "high": newest.seq}
        [found] = self._store.query(
            # These kinds bear the id of something older.
            f"""SELECT minOrNull(seq) AS first, maxOrNull(seq) AS last FROM records
            WHERE {reading.WITHIN} AND {_ASKED} AND kind NOT IN ('deep', 'expiry', 'unreadable')""",
            within | self._asked,
        )
        first, last, end = found["first"], found["last"], newest
        if since is not None:
            before = f"seq < {newest.seq + 1 if first is None else first} AND {_TIME} <= {since}"
            start = self._find(within, before, "seq DESC, time DESC") or start
        low = start.seq + 1 if start else oldest
        if until is not None:
            after = f"seq >= {low - 1 if last is None else last} AND {_TIME} >= {until}"
            end = self._find(within, after, "seq, time") or newest
        first = low if since is None else end.seq + 1 if first is None else first
        last = end.seq if until is None else first - 1 if last is None else last
        promise = {"from": first, "records": max(0, last - first + 1)}
        return [Stretch(start, end)], f"seq BETWEEN {first} AND {last}", promise

    def _plan_person(self, newest: Checkpoint) -> tuple[list[Stretch], str, dict[str, int]]:
        """Only the stretches between checkpoints that hold a record of theirs."""
        found = self._store.query(
            f"""WITH
                marks AS (SELECT DISTINCT chain, seq AS mark FROM checkpoints WHERE {reading.WITHIN}),
                theirs AS (SELECT DISTINCT chain, seq FROM records WHERE {reading.WITHIN} AND {_ASKED})
            SELECT after.mark AS end, any(before.following) AS low, count() AS records
            FROM theirs
            ASOF JOIN marks AS after ON theirs.chain = after.chain AND theirs.seq <= after.mark
            ASOF LEFT JOIN (SELECT chain, mark + 1 AS following FROM marks) AS before
                ON theirs.chain = before.chain AND theirs.seq >= before.following
            GROUP BY end ORDER BY end""",
            {"chain": newest.chain, "low": 0, "high": newest.seq, **self._asked},
        )
        spans: list[list[int]] = []
        for row in found:
            if spans and spans[-1][1] + 1 == row["low"]:
                spans[-1][1] = row["end"]
            else:
                spans.append([row["low"], row["end"]])
        marks = self._at(newest.chain, [seq for low, end in spans for seq in (low - 1, end) if seq >= 0])
        stretches = [Stretch(marks.get(low - 1), marks[end]) for low, end in spans]
        return stretches, _ASKED, {"records": sum(row["records"] for row in found)}

    def _find(self, within: Parameters, condition: str, order: str) -> Checkpoint | None:
        clauses = f"{reading.WITHIN} AND {condition} ORDER BY {order} LIMIT 1"
        values = {**within, "low": max(0, within["low"] - 1)}
        return next(iter(reading.checkpoints_where(self._store, self._trust, clauses, values)), None)

    def _at(self, chain: str, positions: list[int]) -> dict[int, Checkpoint]:
        clauses, found = "chain = {chain:String} AND seq IN {some:Array(UInt64)}", []
        for index in range(0, len(positions), 1000):
            values = {"chain": chain, "some": positions[index : index + 1000]}
            found += reading.checkpoints_where(self._store, self._trust, clauses, values)
        return {each.seq: each for each in found}

    def _stretch(self, stretch: Stretch, shown: str, told: set[str]) -> Iterator[bytes]:
        store, start, end, chain = self._store, stretch.start, stretch.end, stretch.end.chain
        if start:
            yield start.signed.encode()
        for window in reading.windows(store, chain, start.seq + 1 if start else end.first, end.seq):
            pending = reading.checkpoints_in(store, window, self._trust)
            window = {**window, **self._asked}
            query = f"""SELECT seq, hash, record, call_id, person, {shown} FROM records
                WHERE {reading.WITHIN} ORDER BY chain, seq, hash"""
            records = list(reading.distinct(store.blocks(query, window, binary=True)))
            bodies = self._bodies(window, shown)
            body_seq, body, reloaded = -1, b"", False
            for seq, link, record, call, person, show in records:
                while pending and pending[-1].seq < seq:
                    yield pending.pop().signed.encode()
                if not show:
                    yield digest_line(chain, seq, record)
                    continue
                while body_seq < seq:
                    body_seq, body = next(bodies, (2**64, b""))
                if self.header.bodies and body_seq != seq:
                    if not reloaded:  # after the bodies were read, so that it explains every absence
                        reading.load_erasures(store, self._erasures, self._trust)
                        reloaded = True
                    # An erasure names a person, so only those that the bundle needs are in it.
                    rule = self._erasures.covering(
                        call.decode(errors="replace"), person.decode(errors="replace")
                    )
                    if rule and rule not in told:
                        told.add(rule)
                        yield rule.encode()
                yield record_line(chain, seq, link, record, body if body_seq == seq else b"")
        yield end.signed.encode()

    def _bodies(self, window: Parameters, shown: str) -> Iterator[tuple[int, bytes]]:
        if self.header.bodies:
            query = f"""SELECT seq, body FROM bodies
                WHERE {reading.WITHIN} AND seq IN (SELECT seq FROM records WHERE {reading.WITHIN} AND {shown})
                ORDER BY chain, seq
                SETTINGS max_block_size = {BODY_BLOCK_ROWS}, read_in_order_use_buffering = 0"""
            yield from reading.rows(self._store.blocks(query, window, binary=True))
