"""The stage that chains events, stores them and signs checkpoints. It also applies erasures and expiry."""

import time
from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any, Final

from infra.store import Store, StoreUnavailable, checkpoints
from processors.evidence.chaining import Batch, Head, Links, sign
from processors.evidence.erasure import Eraser
from processors.evidence.retention import Expiry
from processors.stages.base import Context, Stage, by_source
from schemas.alerts import pipeline_alert
from schemas.chain import DAY_US, Checkpoint, Role, Signer, Trust
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing, Topic

IDLE_CHECKPOINT_US: Final = 60_000_000
CLEANING_RETRY_US: Final = 60_000_000
STORED_PAUSES: Final = (0, 0.25, 0.5, 1, 2)  # seconds


def wait_until_stored(store: Store, source: str, stop: int) -> None:
    """For other stages. Raises unless the ledger soon has the source's entries below this offset."""
    for seconds in STORED_PAUSES:
        time.sleep(seconds)
        if store.value("SELECT max(last) + 1 FROM chains WHERE source = {s:String}", {"s": source}) >= stop:
            return
    raise CustomsError(f"the ledger has not yet stored the earlier events of {source}")


class Ledger(Stage):
    """Signs each batch before it returns. Its own state changes only once all of a batch is stored."""

    gather_seconds = 0.8  # a batch costs ClickHouse as much as 1,500 further events would
    may_skip = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._store = context.store
        self._eraser, self._expiry = Eraser(context.store), Expiry(context.store, context.clock)
        self._heads: dict[str, Head] = {}  # by source
        self._newest = checkpoints.Newest()
        self._last_batch = 0
        self._clean_after = float("-inf")
        self._looked_for_lost = False

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        self._prepare()
        batch, runs = Batch(self._newest), by_source(entries)
        stored: Links = {}
        if not all(self._follows(batch, run) for run in runs.values()):
            self._learn_newest()
            self._learn_published()
            stored = ChainMap(*map(self._stored_links, runs.values()))
        heads = {source: batch.add(run, self._heads.get(source), stored) for source, run in runs.items()}
        self._eraser.learn(batch.erasures, self._trust)
        bodies = [row for row in batch.bodies if not self._eraser.rules.covering(*row[3:])]
        # In this order, a body always has its record, and a checkpoint has both.
        self._insert("records", "chain seq hash record call_id kind person", batch.records)
        self._insert("bodies", "chain seq body call_id person", bodies)
        self._last_batch = self.context.now()
        signed = self._sign(batch.to_sign)
        self._heads |= heads
        return [*signed, *batch.alerts]

    def tick(self) -> Sequence[Outgoing]:
        """Also vouches that the sources without lag have had nothing more."""
        self._prepare()
        expiries, sources = [*self._close_lost(), *self._clean()], self.caught_up
        # The record is complete only up to its least recent chain, so the silent ones follow the busy ones.
        due = max(self._last_batch, self.context.now() - IDLE_CHECKPOINT_US)
        if not self._newest or any(each.time < due for each in self._open(sources)):
            self._learn_newest()
        silent = [each for each in self._open(sources) if each.time < due]
        if any(Head.at(each) != self._heads.get(each.source) for each in silent):  # signed by another worker
            self._learn_published()
            silent = [each for each in self._open(sources) if each.time < due]
            self._heads |= {each.source: Head.at(each) for each in silent}
        return [*self._sign([(Head.at(each), "idle") for each in silent]), *expiries]

    def retire(self, source: str) -> Sequence[Outgoing]:
        """End the source's chain with a final checkpoint. Does nothing the second time."""
        self._prepare()
        self._learn_newest()
        self._heads.pop(source, None)
        return self._sign([(Head.at(each), "final") for each in self._open({source})])

    def _close_lost(self) -> list[Outgoing]:
        """Once: ends the chains of this machine's journals that went while no process had them open."""
        outgoing: list[Outgoing] = []
        config = self.context.config
        for signed in () if self._looked_for_lost or config.kafka else checkpoints.kept_on_disk(config):
            last = self._newest.learn(signed, self._trust)
            if not (last and last.source.startswith("journal/")):
                continue
            if last.role != "final" and not (config.data_dir / f"{last.source}.db").exists():
                message = (
                    f"{last.source} is gone, with any events after offset {last.seq}. Its chain is closed."
                )
                outgoing += self.retire(last.source)
                outgoing.append(
                    pipeline_alert("journal.deleted", "A journal was deleted", message, last.chain)
                )
        self._looked_for_lost = True
        return outgoing

    def _prepare(self) -> None:
        """A new key, or a new erasure, takes effect without a restart."""
        self._signer = Signer(self.context.keys.ring("checkpoint")[0])
        self._trust = Trust(self.context.keys.public())
        self._eraser.learn([each.data for each in self.context.control.all("erasure")], self._trust)

    def _clean(self) -> list[Outgoing]:
        """Erase and expire. A deletion that ClickHouse keeps refusing must not halt the chain."""
        now, elapsed = self.context.now(), self.context.clock.monotonic()
        if elapsed < self._clean_after:
            return []
        try:
            self._eraser.tick(now)
            return self._expiry.tick(self.context.config.evidence.retention_days, self._signer, self._trust)
        except CustomsError as error:
            self._clean_after = elapsed + CLEANING_RETRY_US / 1e6
            title = "An erasure or expiry could not finish"
            message = (
                f"It is tried again every minute. {error if isinstance(error, StoreUnavailable) else ''}"
            )
            return [pipeline_alert("store.cleaning", title, message.strip(), now // DAY_US)]

    def _follows(self, batch: Batch, run: Sequence[Entry]) -> bool:
        head, offsets = self._heads.get(run[0].source), [entry.offset for entry in run]
        unbroken = offsets == list(range(offsets[0], offsets[0] + len(run)))
        return unbroken and head is not None and batch.continues(head, offsets[0])

    def _stored_links(self, run: Sequence[Entry]) -> dict[tuple[str, int], bytes]:
        """The links around a run that does not simply follow the last one. A checkpoint overrules a row."""
        known = [each for each in self._newest.values() if each.source == run[0].source]
        offsets = [entry.offset for entry in run]
        rows = self._store.stream(
            """SELECT chain, seq, hash FROM records
            WHERE chain IN {chains:Array(String)} AND seq BETWEEN {low:UInt64} AND {high:UInt64}""",
            {"chains": [each.chain for each in known], "low": max(0, min(offsets) - 1), "high": max(offsets)},
        )
        links = {(row["chain"], row["seq"]): row["hash"] for row in rows}
        return links | {(each.chain, each.seq): bytes.fromhex(each.link) for each in known}

    def _sign(self, heads: Sequence[tuple[Head, Role]]) -> list[Outgoing]:
        """Each chain's newest checkpoint is also kept outside the store: in Kafka, or else on disk."""
        config = self.context.config
        issued = sign(heads, self._newest, self._signer, self.context.now())
        checkpoints.save(self._store, issued)
        newest = {each.chain: each for each in issued}.values()
        for each in newest:
            if not config.kafka:
                checkpoints.keep_on_disk(config, each)
            self._newest.learn(each.signed, self._trust)
        return [
            Outgoing(Topic.CHECKPOINTS, each.chain, each.signed.encode()) for each in newest if config.kafka
        ]

    def _learn_newest(self) -> None:
        stored = [row["signed"] for row in self._store.stream("SELECT signed FROM chains ORDER BY chain")]
        for signed in (*stored, *checkpoints.kept_on_disk(self.context.config)):
            self._newest.learn(signed, self._trust)

    def _learn_published(self) -> None:
        """What Kafka keeps counts too, since the store may have lost its newest checkpoints."""
        if self.context.config.kafka:
            self._newest.learn_published(self.context.read(Topic.CHECKPOINTS), self._trust)

    def _open(self, sources: Collection[str]) -> list[Checkpoint]:
        return [each for each in self._newest.values() if each.source in sources and each.role != "final"]

    def _insert(self, table: str, columns: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            self._store.insert(table, dict(zip(columns.split(), zip(*rows, strict=True), strict=True)))
