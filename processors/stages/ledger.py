"""The stage that chains events, stores them and signs checkpoints. It also applies erasures and expiry.

    with open_store(config, serve=True) as store:
        ledger = Ledger(config, keys, store, erasures=lambda: control.all("erasure"))

- Construction does no I/O. Every method may block, and returns messages to append to the log: checkpoints
  (with Kafka only; otherwise they are kept in the data directory), pipeline alerts and expiry events.
- `process` signs each batch before it returns, so stopping needs no last step. After any exception the same
  batch may be given again. A batch costs three inserts whatever its size: give it all that is waiting, up to
  10,000 entries or so.
- With Kafka, pass each value of the checkpoints topic to `keep`, from any thread, and the topic's present
  contents before the first batch. The topic may be compacted: only each key's newest value matters.
- Call `assign` with the sources that this worker reads, at the start and whenever they change. It vouches
  for those while they are silent. Nothing else is needed on a rebalance.
- Call `close` for a journal that is fully processed and will never grow again.

A link depends on the log alone, so replays and zombie workers write identical rows. A chain is extended only
from its newest checkpoint, or by a replay that passes through it: a row in the store is never taken on
trust. When the log does not continue any chain, a new chain begins and an alert says why.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Final, NamedTuple

from infra.keys import Keys
from infra.store import Store, StoreUnavailable, checkpoints
from processors.evidence.erasure import Eraser
from processors.evidence.retention import Expiry
from schemas import events
from schemas.alerts import pipeline_alert
from schemas.chain import (
    CHECKPOINT_RECORDS,
    DAY_US,
    GENESIS,
    Checkpoint,
    Role,
    Signer,
    Trust,
    chain_id,
    link,
    parts,
    public_keys,
)
from schemas.config import Config
from schemas.control import Control
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing, Topic

IDLE_CHECKPOINT_US: Final = 60_000_000
CLEANING_RETRY_US: Final = 60_000_000

log = logging.getLogger(__name__)


class Head(NamedTuple):
    """Where a chain stands. Before its first record, `seq` is `first - 1`."""

    chain: str
    source: str
    first: int
    seq: int
    link: bytes

    @classmethod
    def at(cls, checkpoint: Checkpoint) -> "Head":
        link = bytes.fromhex(checkpoint.link)
        return cls(checkpoint.chain, checkpoint.source, checkpoint.first, checkpoint.seq, link)


@dataclass
class _Batch:
    """What a batch will write. The ledger's own state changes only once all of it is stored."""

    records: list[tuple[str, int, bytes, bytes, str, str, str]] = field(default_factory=list)
    bodies: list[tuple[str, int, bytes, str, str]] = field(default_factory=list)
    to_sign: list[tuple[Head, Role]] = field(default_factory=list)
    alerts: list[Outgoing] = field(default_factory=list)


class Ledger:
    def __init__(
        self,
        config: Config,
        keys: Keys,
        store: Store,
        erasures: Callable[[], Iterable[Control]] = tuple,
        clock: Callable[[], int] = events.now,
    ) -> None:
        self._config, self._keys, self._store, self._clock = config, keys, store, clock
        self._controls = erasures
        self._eraser = Eraser(store)
        self._expiry = Expiry(store, config.evidence.retention_days)
        self._heads: dict[str, Head] = {}  # by source
        self._newest: dict[str, Checkpoint] = {}  # by chain
        self._newest_lock = threading.Lock()
        self._sources: set[str] = set()
        self._ring: list[bytes] = []
        self._last_batch = 0
        self._cleaning_failed: int | None = None

    def keep(self, value: bytes | str) -> bool:
        """Learn of a checkpoint that is kept outside the store. False if it is not authentic."""
        self._load_keys()
        try:
            self._learn(Checkpoint.open(value if isinstance(value, str) else value.decode(), self._trust))
        except ValueError:
            return False
        return True

    def assign(self, sources: Iterable[str]) -> None:
        self._sources = set(sources)

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        self._load_keys()
        self._eraser.learn(self._controls(), self._trust)
        by_source = defaultdict(list)
        for entry in entries:
            by_source[entry.source].append(entry)
        batch = _Batch()
        heads = {source: self._chain(run, batch) for source, run in by_source.items()}
        # In this order, a body always has its record, and a checkpoint has both.
        self._insert("records", "chain seq hash record call_id kind person", batch.records)
        self._insert("bodies", "chain seq body call_id person", batch.bodies)
        self._last_batch = self._clock()
        signed = self._sign(batch.to_sign)
        self._heads |= heads
        self._sources |= set(heads)
        return [*signed, *batch.alerts]

    def tick(self) -> Sequence[Outgoing]:
        self._load_keys()
        self._eraser.learn(self._controls(), self._trust)
        expiries = self._clean()
        # The record is complete only up to its least recent chain, so the silent ones follow the busy ones.
        due = max(self._last_batch, self._clock() - IDLE_CHECKPOINT_US)
        if not self._newest or any(each.time < due for each in self._open(self._sources)):
            self._refresh()
        silent = [each for each in self._open(self._sources) if each.time < due]
        return [*self._sign([(Head.at(each), "idle") for each in silent]), *expiries]

    def close(self, source: str) -> Sequence[Outgoing]:
        """End the source's chain with a final checkpoint. Does nothing the second time."""
        self._refresh()
        self._heads.pop(source, None)
        return self._sign([(Head.at(each), "final") for each in self._open({source})])

    def _clean(self) -> list[Outgoing]:
        """Erase and expire. A deletion that ClickHouse keeps refusing must not halt the chain."""
        now = self._clock()
        if self._cleaning_failed is not None and now < self._cleaning_failed + CLEANING_RETRY_US:
            return []
        try:
            self._eraser.tick(now)
            return self._expiry.tick(now, self._signer, self._trust)
        except CustomsError as error:
            self._cleaning_failed = now
            message = (
                f"It is tried again every minute. {error if isinstance(error, StoreUnavailable) else ''}"
            )
            return [
                pipeline_alert(
                    "store.cleaning", "An erasure or expiry could not finish", message.strip(), now // DAY_US
                )
            ]

    def _chain(self, run: Sequence[Entry], batch: _Batch) -> Head:
        """Link one source's entries."""
        head, stored = self._heads.get(run[0].source), None
        chain, identity, following, previous, signed_to = "", b"", -1, GENESIS, -1
        erased, unreadable = self._eraser.rules, []
        for entry in run:
            seq = entry.offset
            record, body, fields = parts(entry.value)
            digest = sha256(record).digest()
            if seq != following or seq <= signed_to + 1:
                if head and chain:
                    head = head._replace(seq=following - 1, link=previous)
                if not (head and head.seq == seq - 1 and self._may_extend(head)):
                    if stored is None:
                        stored = self._stored_links(run)
                    resumed = self._resume(head, entry, digest, stored, batch)
                    if head and chain and (resumed.chain, resumed.seq) != (chain, head.seq):
                        batch.to_sign.append((head, "head"))
                    head = resumed
                chain, identity, previous = head.chain, bytes.fromhex(head.chain), head.link
                signed_to = self._newest[chain].seq if chain in self._newest else -1
            previous, following = link(previous, identity, seq, digest), seq + 1
            call, kind, person = fields.get("call", ""), fields["kind"], fields.get("person", "")
            batch.records.append((chain, seq, previous, record, call, kind, person))
            if body and not (erased.signed and erased.covering(call, person)):
                batch.bodies.append((chain, seq, body, call, person))
            if kind == "unreadable":
                unreadable.append(seq)
            elif kind == "erasure":
                self._eraser.learn_from_event(fields, self._trust)
            if following % CHECKPOINT_RECORDS == 0 and head:
                batch.to_sign.append((head._replace(seq=seq, link=previous), "head"))
        assert head
        if unreadable:
            message = (
                f"{len(unreadable)} entries of {head.source}, from offset {unreadable[0]}, are not events. "
                "They are chained by their digests. Only Customs should write to this log."
            )
            title = "The event log holds an unreadable entry"
            batch.alerts.append(pipeline_alert("chain.unreadable", title, message, chain, unreadable[0]))
        head = head._replace(seq=following - 1, link=previous)
        batch.to_sign.append((head, "head"))
        return head

    def _may_extend(self, head: Head) -> bool:
        newest = self._newest.get(head.chain)
        return newest is not None and newest.seq <= head.seq and newest.role != "final"

    def _stored_links(self, run: Sequence[Entry]) -> dict[tuple[str, int], bytes]:
        """The links around a run that does not simply follow the last one. A checkpoint overrules a row."""
        self._refresh()
        known = [each for each in self._all() if each.source == run[0].source]
        offsets = [entry.offset for entry in run]
        rows = self._store.stream(
            """SELECT chain, seq, hash FROM records
            WHERE chain IN {chains:Array(String)} AND seq BETWEEN {low:UInt64} AND {high:UInt64}""",
            {"chains": [each.chain for each in known], "low": max(0, min(offsets) - 1), "high": max(offsets)},
        )
        links = {(row["chain"], row["seq"]): row["hash"] for row in rows}
        return links | {(each.chain, each.seq): bytes.fromhex(each.link) for each in known}

    def _resume(
        self,
        last: Head | None,
        entry: Entry,
        digest: bytes,
        stored: dict[tuple[str, int], bytes],
        batch: _Batch,
    ) -> Head:
        """The head that this entry extends."""
        source, seq = entry.source, entry.offset
        fresh = Head(chain_id(source, seq, digest), source, seq, seq - 1, GENESIS)
        if fresh.chain in self._newest:
            return fresh
        known = sorted((each for each in self._all() if each.source == source), key=lambda each: -each.time)
        fitting = []
        for newest in known:
            followed = last is not None and (last.chain, last.seq) == (newest.chain, seq - 1)
            previous = last.link if last and followed else stored.get((newest.chain, seq - 1))
            if previous is None:
                continue
            head = Head(newest.chain, source, newest.first, seq - 1, previous)
            expected = stored.get((newest.chain, seq)) if seq <= newest.seq else None
            if expected == link(previous, bytes.fromhex(newest.chain), seq, digest):
                return head
            # Inside the signed part, a row that the store lacks is filled in again.
            if expected is None and (seq <= newest.seq or (seq - 1 == newest.seq and newest.role != "final")):
                fitting.append(head)
        if fitting:
            return fitting[0]
        ended = last or (Head.at(known[0]) if known else None)
        batch.to_sign += [(Head.at(each), "final") for each in known if each.role != "final"]
        if ended or seq:
            batch.alerts.append(_new_chain_alert(fresh, ended))
        return fresh

    def _sign(self, heads: Sequence[tuple[Head, Role]]) -> list[Outgoing]:
        """Checkpoints for those heads that are not behind their chain's newest."""
        chains = sorted({each.chain for each in self._all()} | {head.chain for head, _ in heads})
        # A chain that another has taken over from is closed where it last stood.
        current = {head.source: head.chain for head, role in heads if role == "head"}
        issued: list[Checkpoint] = []
        newest: dict[str, Checkpoint] = {}
        for head, role in sorted(set(heads), key=lambda pair: (pair[0].seq, pair[1] == "final")):
            before = newest.get(head.chain) or self._newest.get(head.chain)
            if before is None or head.seq > before.seq or (role != "head" and head.seq == before.seq):
                claims = head._asdict() | {"link": head.link.hex(), "time": self._clock(), "chains": chains}
                newest[head.chain] = Checkpoint.issue(self._signer, **claims, role=role)
                issued.append(newest[head.chain])
        for chain, last in newest.items():
            if last.role == "head" and current[last.source] != chain:
                newest[chain] = last.reissue(self._signer, role="final")
                issued.append(newest[chain])
        # A replay that reaches a chain's newest checkpoint issues it again: the first attempt may have
        # stopped before it was kept, or the store may have lost it.
        for head, _ in heads:
            if head.chain not in newest and head == Head.at(known := self._newest[head.chain]):
                newest[head.chain] = known
                issued.append(known)
        checkpoints.save(self._store, issued)
        for each in newest.values():
            if not self._config.kafka:
                checkpoints.keep_on_disk(self._config, each)
            self._learn(each)
        published = newest.values() if self._config.kafka else ()
        return [Outgoing(Topic.CHECKPOINTS, each.chain, each.signed.encode()) for each in published]

    def _refresh(self) -> None:
        for signed in (*checkpoints.newest(self._store), *checkpoints.kept_on_disk(self._config)):
            self.keep(signed)

    def _learn(self, checkpoint: Checkpoint) -> None:
        with self._newest_lock:
            known = self._newest.get(checkpoint.chain, checkpoint)
            self._newest[checkpoint.chain] = max(known, checkpoint, key=lambda each: each.rank)

    def _all(self) -> list[Checkpoint]:
        with self._newest_lock:
            return list(self._newest.values())

    def _open(self, sources: set[str]) -> list[Checkpoint]:
        return [each for each in self._all() if each.source in sources and each.role != "final"]

    def _load_keys(self) -> None:
        """A rotation takes effect without a restart."""
        if (ring := self._keys.ring("checkpoint")) != self._ring:
            self._signer, self._trust, self._ring = Signer(ring[0]), Trust(public_keys(ring)), ring

    def _insert(self, table: str, columns: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            self._store.insert(table, dict(zip(columns.split(), zip(*rows, strict=True), strict=True)))


def _new_chain_alert(fresh: Head, ended: Head | None) -> Outgoing:
    expected = ended.seq + 1 if ended else 0
    if fresh.first > expected:
        rule, title = "chain.gap", "Events were lost before they were chained"
        cause = f"Offsets {expected} to {fresh.first - 1} of {fresh.source} are in no chain."
    else:
        rule, title = "chain.restarted", "The event log no longer matches its chain"
        cause = (
            f"{fresh.source} differs from its chain at offset {fresh.first}: was it recreated or restored?"
        )
    message = f"{cause} Chain {fresh.chain} begins at offset {fresh.first}."
    log.warning("%s", message)
    return pipeline_alert(rule, title, message, fresh.chain)
