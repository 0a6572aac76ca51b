"""Walks one chain in constant memory. It does no I/O, and believes nothing but signatures.

Comments number the steps as docs/format.md does.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Final

import orjson

from schemas import events
from schemas.bundle import Damage, DamageKind, Items, Link
from schemas.chain import DAY_US, GENESIS, Checkpoint, Erasures, UnknownKey, chain_id, link
from schemas.config.store import MIN_RETENTION_DAYS

# How far to look for a record that is out of its place, before calling it edited or deleted.
LOOK_AHEAD: Final = 100_000
PROGRESS_RECORDS: Final = 4096


def iso(time: int) -> str:
    return f"{datetime.fromtimestamp(time // 1_000_000, UTC):%Y-%m-%dT%H:%M:%S}.{time % 1_000_000:06}Z"


@contextlib.contextmanager
def authentic(what: str, chain: str = "", seq: int | None = None) -> Iterator[None]:
    """Turns a statement that does not open into damage."""
    try:
        yield
    except ValueError as error:
        kind: DamageKind = "wrong key" if isinstance(error, UnknownKey) else "bad signature"
        raise Damage(kind, f"{what} cannot be trusted: {error}", chain, seq) from None


@dataclass
class Report:
    records: int = 0
    withheld: int = 0  # records given only by their digests
    unsigned: int = 0  # records after their chain's last checkpoint
    bodies: int = 0
    erased: int = 0
    unreadable: int = 0
    checkpoints: int = 0
    ends: dict[str, Checkpoint] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    person: str | None = None
    since: int | None = None
    until: int | None = None
    exported: int | None = None

    @property
    def complete_to(self) -> int | None:
        """V9. Everything that was chained up to this signed time is here."""
        if self.person is not None or self.damage or not self.ends:
            return None
        growing = [end.time for end in self.ends.values() if end.role != "final"]
        signed = min(growing) if growing else max(end.time for end in self.ends.values())
        return signed if self.until is None else min(signed, self.until)

    def note_breaks(self) -> None:
        """Where a log did not continue its chain. Nothing was tampered with, but events may be missing."""
        reached: dict[str, int] = {}
        for end in sorted(self.ends.values(), key=lambda end: (end.role != "final", end.time)):
            expected = reached.get(end.source, 0)
            if end.first > expected and self.until is None and self.person is None:
                self.notes.append(
                    f"gap: offsets {expected} to {end.first - 1} of {end.source} are in no chain"
                )
            elif end.first < expected:
                self.notes.append(f"restart: {end.source} began chain {end.chain} at offset {end.first}")
            reached[end.source] = end.seq + 1


class Verifier:
    def __init__(
        self,
        kept: Iterable[Checkpoint],
        *,
        bodies: bool,
        progress: Callable[[int], None] = lambda done: None,
        clock: Callable[[], int] = events.now,
    ) -> None:
        """`kept` are checkpoints from somewhere other than the evidence itself."""
        self.report = Report()
        self.erasures = Erasures()
        self.reload_erasures: Callable[[], None] = lambda: None
        self.kept: dict[str, list[Checkpoint]] = {}
        for checkpoint in sorted(kept, key=lambda each: each.rank):
            self.kept.setdefault(checkpoint.chain, []).append(checkpoint)
        self._bodies, self._progress, self._clock = bodies, progress, clock

    def chain(self, chain: str, source: str, items: Items) -> tuple[int, range]:
        """Raises the first `Damage`. Returns how many records were shown in full, and their span.

        `items` are the chain's links in order, each checkpoint after the link that it signs.
        """
        report, identity = self.report, bytes.fromhex(chain)
        # After a rollback, two may sign one position. Each must be met.
        kept = {seq: list(same) for seq, same in itertools.groupby(self.kept.get(chain, ()), lambda c: c.seq)}
        expected, previous, shown, first, last = -1, GENESIS, 0, 0, -1
        signed: Checkpoint | None = None
        for item in items:
            if isinstance(item, Checkpoint):
                report.checkpoints += 1
                covered = signed is not None and signed.seq == expected - 1
                if expected < 0 or (report.person is not None and covered and item.seq >= expected):
                    self._check_start(item)  # V3
                    expected, previous = item.seq + 1, bytes.fromhex(item.link)
                    for each in kept.pop(item.seq, ()):
                        self._check_link(each, expected, previous, signed, items)
                self._check_link(item, expected, previous, signed, items)  # V6
                signed = max(signed or item, item, key=lambda each: each.rank)
                continue
            _, seq, claimed, record, digest, _, _ = item
            if expected < 0:
                self._check_beginning(item, source, items)  # V3
                expected = seq
            following = link(previous, identity, expected, digest)  # V4
            if seq != expected or (record and claimed != following):
                raise _diagnose(chain, expected, previous, item, items)
            expected, previous = seq + 1, following
            if record:
                shown, first, last = shown + 1, first if shown else seq, seq
                self._check_record(item)  # V5
            else:
                report.withheld += 1
            if seq in kept:
                for each in kept.pop(seq):
                    self._check_link(each, expected, previous, signed, items)  # V8
            if not seq % PROGRESS_RECORDS:
                self._progress(report.records + shown)
        report.records += shown
        self._check_end(chain, expected, signed, itertools.chain(*kept.values()))
        return shown, range(first, last + 1)

    def require(self, listed: Iterable[str], present: Iterable[str]) -> None:
        """V7."""
        for chain in sorted(set(listed) - set(present)):
            raise Damage("missing chain", "a checkpoint lists it, but it is not here", chain)

    def _check_start(self, start: Checkpoint) -> None:
        since = self.report.since
        if self.report.person is not None or (since is not None and start.time <= since):
            return
        if start.role != "anchor" or start.time > self._clock() - MIN_RETENTION_DAYS * DAY_US:
            problem = (
                f"the records up to here are gone, though they were signed at {iso(start.time)} and "
                f"only an anchor older than {MIN_RETENTION_DAYS} days may stand for them"
            )
            raise Damage("false expiry", problem, start.chain, start.seq)
        self.report.notes.append(
            f"expired: chain {start.chain} up to seq {start.seq}, signed {iso(start.time)}"
        )

    def _check_beginning(self, item: Link, source: str, rest: Items) -> None:
        if chain_id(source, item.seq, item.digest) == item.chain:
            return
        ahead = list(itertools.islice(rest, LOOK_AHEAD // 10))
        checkpoint = next((each for each in ahead if isinstance(each, Checkpoint)), None)
        first = checkpoint.first if checkpoint else 0
        damage = _diagnose(item.chain, first, GENESIS, item, iter(ahead))
        if item.seq > first and damage.kind == "deleted record":
            problem = f"the chain began here, but its records up to seq {item.seq - 1} were deleted"
            raise Damage("false expiry", f"{problem} and no anchor stands for them", item.chain, first)
        if item.hash == link(GENESIS, bytes.fromhex(item.chain), first, item.digest):
            raise Damage("rewritten chain", "this is not the record that it began with", item.chain, first)
        raise damage

    def _check_link(
        self, checkpoint: Checkpoint, expected: int, previous: bytes, signed: Checkpoint | None, rest: Items
    ) -> None:
        chain = checkpoint.chain
        if checkpoint.seq >= expected:
            if later := next((each for each in rest if isinstance(each, Link)), None):
                raise _diagnose(chain, expected, previous, later, rest)
            raise Damage("cut tail", f"records up to seq {checkpoint.seq} were signed", chain, expected)
        if checkpoint.seq < expected - 1:
            raise Damage("reordered records", "its checkpoint is out of place", chain, checkpoint.seq)
        if checkpoint.link != previous.hex():
            start = min(signed.seq + 1 if signed else checkpoint.first, checkpoint.seq)
            problem = f"the links up to seq {checkpoint.seq} are not those signed at {iso(checkpoint.time)}"
            raise Damage("rewritten chain", problem, chain, start)

    def _check_record(self, item: Link) -> None:
        fields, report = _fields(item.record), self.report
        call, kind, person = fields.get("call", ""), fields.get("kind"), fields.get("person", "")
        if item.columns and item.columns != (str(call).encode(), str(kind).encode(), str(person).encode()):
            raise Damage("edited column", "a column beside it differs from the record", *item[:2], call)
        if report.person not in (None, person):
            raise Damage("malformed bundle", "this record is not that person's", *item[:2], call)
        if kind == "unreadable":
            report.unreadable += 1
        if item.body_digest:
            report.bodies += 1
            if item.body_digest.hex() != fields.get("body"):
                raise Damage("edited body", "it is not the body that the record names", *item[:2], call)
        elif self._bodies and "body" in fields:
            if not self.erasures.covering(str(call), str(person)):
                self.reload_erasures()
                if not self.erasures.covering(str(call), str(person)):
                    raise Damage("removed body", "no erasure covers it", *item[:2], call)
            report.erased += 1

    def _check_end(
        self, chain: str, expected: int, signed: Checkpoint | None, unmet: Iterable[Checkpoint]
    ) -> None:
        report = self.report
        for checkpoint in unmet:  # V8
            asked_for = report.person is None and (report.until is None or checkpoint.time <= report.until)
            if asked_for and checkpoint.seq >= expected:
                if expected < 0:
                    raise Damage("missing chain", "it was signed, but none of it is here", chain)
                problem = f"records up to seq {checkpoint.seq} were signed at {iso(checkpoint.time)}"
                if report.exported and report.exported < checkpoint.time:
                    problem += "; the bundle says that it is older than that, so ask for a newer export"
                raise Damage("cut tail", problem, chain, expected)
            report.notes.append(f"not checked: the kept checkpoint at seq {checkpoint.seq} of chain {chain}")
        if signed is None:
            raise Damage("cut tail", "no checkpoint covers its records", chain)
        report.unsigned += expected - 1 - signed.seq
        report.ends[chain] = signed


def _fields(record: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(record)
    except ValueError:
        return {}  # then its link is forged too, which the next checkpoint shows
    return fields if type(fields) is dict else {}


def _diagnose(chain: str, expected: int, previous: bytes, found: Link, rest: Items) -> Damage:
    """Says what is wrong at a position whose link does not follow."""
    identity, call = bytes.fromhex(chain), str(_fields(found.record).get("call", ""))[:32]
    if found.seq < expected:
        return Damage("edited record", "a second record claims this position", chain, found.seq, call)
    for other in itertools.islice(rest, LOOK_AHEAD):
        if isinstance(other, Link):
            fitting = link(previous, identity, expected, other.digest) in (found.hash, other.hash)
            if fitting and other.seq == found.seq:
                return Damage("edited record", "a second record claims this position", chain, found.seq, call)
            if fitting or (other.seq == expected != found.seq):
                call = str(_fields(other.record).get("call", ""))[:32]
                return Damage(
                    "reordered records", "the record that belongs here comes later", chain, expected, call
                )
    if found.seq > expected:
        return Damage("deleted record", f"the next one present is seq {found.seq}", chain, expected)
    return Damage("edited record", "its bytes do not give its link", chain, expected, call)
