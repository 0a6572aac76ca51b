"""Erasure: a signed, standing rule, and the removal of the bodies that it covers."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Final

from infra.store import Parameters, QueryFailed, Store
from schemas.chain import Erasures, Trust
from schemas.errors import CustomsError

# A worker that had not yet heard of a rule may have stored a body just after the purge.
SWEEP_DELAYS_US: Final = (0, 10_000_000)
SWEEP_EVERY_US: Final = 3_600_000_000
RULES_PER_STATEMENT: Final = 500
PARTS_WAIT_SECONDS: Final = 120

_COVERED: Final = """call_id IN {calls:Array(String)} OR (
    person IN {persons:Array(String)}
    AND call_id < {bounds:Array(String)}[indexOf({persons:Array(String)}, person)])"""


def _selections(rules: Erasures) -> Iterator[Parameters]:
    calls, persons = list(rules.calls), list(rules.persons)
    for start in range(0, max(len(calls), len(persons)), RULES_PER_STATEMENT):
        some = slice(start, start + RULES_PER_STATEMENT)
        bounds = [rules.persons[person][0] for person in persons[some]]
        yield {"calls": calls[some], "persons": persons[some], "bounds": bounds}


def covered_bodies(store: Store, rules: Erasures) -> int:
    query = f"SELECT uniqExact(chain, seq) FROM bodies WHERE {_COVERED}"
    return sum(store.value(query, selection) for selection in _selections(rules))


def purge(store: Store, rules: Erasures) -> None:
    """Store the rules, then delete what they cover. Old parts may hold it for a few seconds more."""
    stored = {row["signed"] for row in store.stream("SELECT signed FROM erasures")}
    store.insert("erasures", {"signed": sorted(rules.signed - stored)})
    for selection in _selections(rules):
        for table in ("fingerprints", "bodies"):
            if store.value(f"SELECT 1 FROM {table} WHERE {_COVERED} LIMIT 1", selection):
                store.command(f"ALTER TABLE {table} DELETE WHERE {_COVERED}", selection)


def wait_for_old_parts(store: Store) -> None:
    """Returns once every part that a purge replaced is gone from the disk."""
    # Old parts that an earlier process left are listed only once they are loaded, which takes a moment
    # after a start. A server's account may lack the right to wait for that.
    with contextlib.suppress(QueryFailed):
        for table in ("bodies", "fingerprints"):
            store.command(f"SYSTEM WAIT LOADING PARTS {table}")
    ours = "database = currentDatabase() AND table IN ('bodies', 'fingerprints')"
    if store.value(f"SELECT count() FROM system.detached_parts WHERE {ours}"):
        raise CustomsError(
            "ClickHouse holds detached parts of `bodies` or `fingerprints`, which erasure does not reach. "
            "Drop those listed in system.detached_parts, and erase again"
        )
    # Naming _state shows the parts that are being deleted too.
    old_parts = f"SELECT groupArray((table, name)) FROM system.parts WHERE {ours} AND _state != 'Active'"
    waiting, deadline = set(store.value(old_parts)), time.monotonic() + PARTS_WAIT_SECONDS
    while waiting:
        if time.monotonic() > deadline:
            raise CustomsError(
                f"{len(waiting)} old parts are still on disk, perhaps held by a long query. Erase again"
            )
        time.sleep(0.2)
        waiting &= set(store.value(old_parts))


class Eraser:
    """The ledger's part: it knows every rule, and keeps the store clear of what they cover."""

    def __init__(self, store: Store) -> None:
        self.rules = Erasures()
        self._store = store
        self._loaded = False
        self._swept = 0  # how many rules the scheduled sweeps know of
        self._sweeps: list[int] = []

    def learn(self, holders: Iterable[object], trust: Trust) -> None:
        """Learn the authentic rules under `signed` in each holder and, the first time, those in the store."""
        stored = [] if self._loaded else self._store.query("SELECT signed FROM erasures")
        self._loaded = True
        for holder in (*stored, *holders):
            if isinstance(holder, dict) and isinstance(signed := holder.get("signed"), str):
                with contextlib.suppress(ValueError):
                    self.rules.learn(signed, trust)

    def tick(self, now: int) -> None:
        if len(self.rules.signed) > self._swept:
            self._swept, self._sweeps = len(self.rules.signed), [now + delay for delay in SWEEP_DELAYS_US]
        if self._sweeps and self._sweeps[0] <= now:
            purge(self._store, self.rules)
            self._sweeps = self._sweeps[1:] or [now + SWEEP_EVERY_US]
