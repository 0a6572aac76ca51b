"""Verifies the store as it stood when verification began. The processors may go on writing meanwhile."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Final

from infra.store import Parameters, Store
from processors.evidence import derived, reading
from processors.evidence.verifier import Report, Verifier
from schemas import events
from schemas.bundle import Damage, Items, Link
from schemas.chain import CALL_ID, Checkpoint, Trust

# A batch's records are stored a moment before its checkpoint.
SIGNING_SECONDS: Final = 15

_MISLABELLED_CHECKPOINTS: Final = """WITH JSONExtractString(signed, 'statement') AS statement
SELECT chain, seq FROM checkpoints
WHERE toUnixTimestamp64Micro(time) != JSONExtractInt(statement, 'time')
    OR role != JSONExtractString(statement, 'role')
LIMIT 1"""


def verify_store(
    store: Store,
    trust: Trust,
    kept: Iterable[Checkpoint] = (),
    *,
    bodies: bool = True,
    progress: Callable[[int], None] = lambda done: None,
    clock: Callable[[], int] = events.now,
) -> Report:
    """Reports the first damage in each chain. `kept` must have been read before this call."""
    verifier = Verifier(kept, bodies=bodies, progress=progress, clock=clock)
    verifier.reload_erasures = lambda: reading.load_erasures(store, verifier.erasures, trust)
    report, stop = verifier.report, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            columns = pool.submit(derived.check, store, bodies=bodies, stop=stop)
            try:
                _verify_chains(store, trust, verifier, bodies)
            except Damage as damage:
                report.damage.append(damage)
            if not report.damage:  # or the derived tables would only echo it
                report.damage += columns.result()
        finally:
            stop.set()
    report.note_breaks()
    return report


def _extents(store: Store) -> dict[str, tuple[int, int]]:
    found = store.query("SELECT chain, min(seq) AS low, max(seq) AS high FROM records GROUP BY chain")
    return {row["chain"]: (row["low"], row["high"]) for row in found}


def _verify_chains(store: Store, trust: Trust, verifier: Verifier, bodies: bool) -> None:
    report, before, deadline = verifier.report, _extents(store), time.monotonic() + SIGNING_SECONDS
    while True:
        newest = reading.newest_checkpoints(store, trust)
        covered = all(chain in newest and newest[chain].seq >= high for chain, (_, high) in before.items())
        if covered or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    extents = _extents(store)
    ends = {chain: kept[-1] for chain, kept in verifier.kept.items()} | newest
    for chain in sorted({*before, *ends}):
        try:
            if chain not in ends or not CALL_ID.fullmatch(chain):
                raise Damage("rewritten chain", "no checkpoint names this chain", chain, before[chain][0])
            end, anchor = ends[chain], reading.anchor(store, chain, trust)
            if chain not in extents and not anchor:
                raise Damage("missing chain", f"it was signed up to seq {end.seq}, but has no records", chain)
            low = extents[chain][0] if chain in extents else end.seq + 1
            high = max(end.seq, before.get(chain, (0, 0))[1])
            # An expiry that has not yet deleted its records leaves them to be verified from where they start.
            start = anchor if anchor and low > anchor.seq else _checkpoint_before(store, chain, low, trust)
            items = _items(store, trust, chain, start, start.seq + 1 if start else low, high, end, bodies)
            verifier.chain(chain, end.source, items)
            if (signed := report.ends[chain].seq) < high:
                problem = "no checkpoint covers it. If the processors stopped in mid-batch, start them first"
                raise Damage("unsigned record", problem, chain, signed + 1)
        except Damage as damage:
            report.damage.append(damage)
    listed = [*ends.values(), *(each for kept in verifier.kept.values() for each in kept)]
    verifier.require((chain for each in listed for chain in each.chains), {*extents, *ends})
    for row in [] if report.damage else store.query(_MISLABELLED_CHECKPOINTS):
        raise Damage("edited column", "a column differs from its checkpoint", row["chain"], row["seq"])


def _checkpoint_before(store: Store, chain: str, low: int, trust: Trust) -> Checkpoint | None:
    if not low:
        return None
    found = reading.checkpoints_in(store, {"chain": chain, "low": low - 1, "high": low - 1}, trust)
    return max(found, key=lambda each: each.role == "anchor", default=None)


def _items(
    store: Store,
    trust: Trust,
    chain: str,
    start: Checkpoint | None,
    low: int,
    high: int,
    end: Checkpoint,
    bodies: bool,
) -> Items:
    if start:
        yield start
    for window in reading.windows(store, chain, low, high):
        pending = reading.checkpoints_in(store, window, trust)
        held = _bodies(store, window) if bodies else {}
        query = f"""SELECT seq, hash, record, call_id, kind, person FROM records
            WHERE {reading.WITHIN} ORDER BY chain, seq, hash"""
        for row in reading.distinct(iter(list(store.blocks(query, window, binary=True)))):
            seq, record = row[0], row[2]
            while pending and pending[-1].seq < seq:
                yield pending.pop()
            body, call, person = held.get(seq) or (b"", row[3], row[5])
            columns = row[3:] if (call, person) == (row[3], row[5]) else (b"?", b"?", b"?")
            yield Link(chain, seq, row[1], record, sha256(record).digest(), body, columns)
        yield from reversed(pending)
    if low > high:
        yield end


def _bodies(store: Store, window: Parameters) -> dict[int, tuple[bytes, ...]]:
    """Each body's digest, call id and person. Of two that differ, neither counts as right."""
    held: dict[int, tuple[bytes, ...]] = {}
    query = f"SELECT seq, SHA256(body), call_id, person FROM bodies WHERE {reading.WITHIN}"
    for row in reading.rows(store.blocks(query, window, binary=True)):
        if (known := held.setdefault(row[0], row[1:])) != row[1:]:
            held[row[0]] = tuple(
                one if one == other else b"?" for one, other in zip(known, row[1:], strict=True)
            )
    return held
