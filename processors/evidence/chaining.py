"""Turns a log's entries into links and checkpoints. It does no I/O.

A link depends on the log alone, so replays and zombie workers write identical rows. A chain is extended only
from its newest checkpoint, or by a replay that passes through it: a row in the store is never taken on
trust. When the log does not continue any chain, a new chain begins and an alert says why.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from schemas.alerts import pipeline_alert
from schemas.chain import CHECKPOINT_RECORDS, GENESIS, Checkpoint, Role, Signer, chain_id, link, parts
from schemas.log import Entry, Outgoing

Newest = Mapping[str, Checkpoint]  # each chain's newest checkpoint
Links = Mapping[tuple[str, int], bytes]  # by chain and seq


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


class Batch:
    """What is to be stored, signed and published for the entries that have been added."""

    def __init__(self, newest: Newest) -> None:
        self._newest = newest
        self.records: list[tuple[str, int, bytes, bytes, str, str, str]] = []
        self.bodies: list[tuple[str, int, bytes, str, str]] = []
        self.erasures: list[object] = []  # the `detail` of each erasure event
        self.to_sign: list[tuple[Head, Role]] = []
        self.alerts: list[Outgoing] = []

    def continues(self, head: Head, seq: int) -> bool:
        """Whether an entry at this offset simply follows the head, with no need of stored links."""
        newest = self._newest.get(head.chain)
        return head.seq == seq - 1 and (newest is None or (newest.seq < seq and newest.role != "final"))

    def add(self, run: Sequence[Entry], head: Head | None, stored: Links) -> Head:
        """Link one source's entries, from where it last stood. Gives its new head."""
        unreadable = []
        for entry in run:
            record, body, fields = parts(entry.value)
            seq, digest = entry.offset, sha256(record).digest()
            if not (head and self.continues(head, seq)):
                resumed = self._resume(head, entry, digest, stored)
                if head and entry is not run[0] and (resumed.chain, resumed.seq) != (head.chain, head.seq):
                    self.to_sign.append((head, "head"))
                head = resumed
            chain, source, first, _, previous = head
            head = Head(chain, source, first, seq, link(previous, bytes.fromhex(chain), seq, digest))
            call, kind, person = fields.get("call", ""), fields["kind"], fields.get("person", "")
            self.records.append((chain, seq, head.link, record, call, kind, person))
            if body:
                self.bodies.append((chain, seq, body, call, person))
            if kind == "unreadable":
                unreadable.append(seq)
            elif kind == "erasure":
                self.erasures.append(fields.get("detail"))
            if (seq + 1) % CHECKPOINT_RECORDS == 0:
                self.to_sign.append((head, "head"))
        assert head
        if unreadable:
            message = (
                f"{len(unreadable)} entries of {head.source}, from offset {unreadable[0]}, are not events. "
                "They are chained by their digests. Only Customs should write to this log."
            )
            title = "The event log holds an unreadable entry"
            self.alerts.append(pipeline_alert("chain.unreadable", title, message, head.chain, unreadable[0]))
        self.to_sign.append((head, "head"))
        return head

    def _resume(self, last: Head | None, entry: Entry, digest: bytes, stored: Links) -> Head:
        """The head that this entry extends."""
        source, seq = entry.source, entry.offset
        fresh = Head(chain_id(source, seq, digest), source, seq, seq - 1, GENESIS)
        if fresh.chain in self._newest:
            return fresh
        known = sorted((c for c in self._newest.values() if c.source == source), key=lambda c: -c.time)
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
        self.to_sign += [(Head.at(each), "final") for each in known if each.role != "final"]
        if ended or seq:
            self.alerts.append(_new_chain_alert(fresh, ended))
        return fresh


def sign(heads: Sequence[tuple[Head, Role]], known: Newest, signer: Signer, now: int) -> list[Checkpoint]:
    """Checkpoints for those heads that are not behind their chain's newest, each chain's in order."""
    chains = sorted({*known, *(head.chain for head, _ in heads)})
    issued: list[Checkpoint] = []
    newest: dict[str, Checkpoint] = {}
    for head, role in sorted(set(heads), key=lambda pair: (pair[0].seq, pair[1] == "final")):
        before = newest.get(head.chain) or known.get(head.chain)
        if before is None or head.seq > before.seq or (role != "head" and head.seq == before.seq):
            claims = head._asdict() | {"link": head.link.hex(), "time": now, "chains": chains}
            newest[head.chain] = Checkpoint.issue(signer, **claims, role=role)
            issued.append(newest[head.chain])
    # A chain that another has taken over from is closed where it last stood.
    current = {head.source: head.chain for head, role in heads if role == "head"}
    overtaken = [
        each for each in newest.values() if each.role == "head" and current[each.source] != each.chain
    ]
    # A replay that reaches a chain's newest checkpoint issues it again: the first attempt may have
    # stopped before it was kept, or the store may have lost it.
    reached = [
        known[h.chain] for h, _ in set(heads) if h.chain not in newest and h == Head.at(known[h.chain])
    ]
    return [*issued, *(each.reissue(signer, role="final") for each in overtaken), *reached]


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
    return pipeline_alert(
        rule, title, f"{cause} Chain {fresh.chain} begins at offset {fresh.first}.", fresh.chain
    )
