"""Reads a chain from the store in order, a window at a time."""

import itertools
from collections.abc import Iterator
from typing import Any, Final

from infra.store import Columns, Parameters, Store
from processors.evidence.verifier import authentic
from schemas.chain import Checkpoint, Erasures, Trust

WINDOW_RECORDS: Final = 16_384
# A checkpoint vouches for everything before it, so a slow chain's many need not all be checked.
CHECKPOINTS_PER_RUN: Final = 8

WITHIN: Final = "chain = {chain:String} AND seq BETWEEN {low:UInt64} AND {high:UInt64}"


def windows(store: Store, chain: str, low: int, high: int) -> Iterator[Parameters]:
    """Values for WITHIN. A stretch with no rows is stepped over, however long it is."""
    while low <= high:
        yield {"chain": chain, "low": low, "high": min(high, low + WINDOW_RECORDS - 1)}
        low += WINDOW_RECORDS
        if high - low > 1000 * WINDOW_RECORDS:
            rest = {"chain": chain, "low": low, "high": high}
            low = store.value(f"SELECT seq FROM records WHERE {WITHIN} ORDER BY seq LIMIT 1", rest) or high


def rows(blocks: Iterator[Columns]) -> Iterator[tuple[Any, ...]]:
    return itertools.chain.from_iterable(zip(*block.values(), strict=True) for block in blocks)


def distinct(blocks: Iterator[Columns]) -> Iterator[tuple[Any, ...]]:
    """Drops a replay's repeats. FINAL would also hide a row that differs from its twin."""
    return (row for row, _ in itertools.groupby(rows(blocks)))


def checkpoints_where(store: Store, trust: Trust, clauses: str, values: Parameters) -> list[Checkpoint]:
    """`clauses` follow WHERE. Raises `Damage` for one that is not authentic."""
    found = store.query(f"SELECT chain, seq, signed FROM checkpoints WHERE {clauses}", values)
    return [_opened(trust, **row) for row in found]


def checkpoints_in(store: Store, window: Parameters, trust: Trust) -> list[Checkpoint]:
    """In descending order."""
    clauses = f"{WITHIN} ORDER BY seq DESC, time DESC LIMIT {CHECKPOINTS_PER_RUN} BY intDiv(seq, 1024)"
    return checkpoints_where(store, trust, clauses, window)


def newest_checkpoints(store: Store, trust: Trust) -> dict[str, Checkpoint]:
    found = store.query("SELECT chain, last AS seq, signed FROM chains ORDER BY chain")
    return {row["chain"]: _opened(trust, **row) for row in found}


def anchor(store: Store, chain: str, trust: Trust) -> Checkpoint | None:
    """The checkpoint at which the chain was last cut."""
    clauses = "chain = {chain:String} AND role = 'anchor' ORDER BY seq DESC LIMIT 1"
    return next(iter(checkpoints_where(store, trust, clauses, {"chain": chain})), None)


def _opened(trust: Trust, chain: str, seq: int, signed: str) -> Checkpoint:
    with authentic("its checkpoint", chain, seq):
        checkpoint = Checkpoint.open(signed, trust)
        if (checkpoint.chain, checkpoint.seq) != (chain, seq):
            raise ValueError("it was signed for another position")
    return checkpoint


def load_erasures(store: Store, erasures: Erasures, trust: Trust) -> None:
    for row in store.query("SELECT signed FROM erasures"):
        with authentic("an erasure"):
            erasures.learn(row["signed"], trust)
