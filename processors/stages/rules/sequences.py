"""The stage that raises the alerts which span calls. A person's events share a partition, and so a worker.

After a restart or a rebalance it reads what came before from the store, and waits if that is away. It keeps
a place in the log apart from the other rules, so its alerts are then late, and theirs are not.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import orjson

from processors.stages.base import Context, by_source
from processors.stages.ledger import wait_until_stored
from processors.stages.rules.alerting import Alerting, in_order
from processors.stages.rules.memory import Memory
from schemas import events
from schemas.events import MALFORMED, MESSAGES, Findings, Record
from schemas.log import Entry, Outgoing

MAX_RECALLED: Final = 200_000  # entries of each source

_RANGE: Final = """chain IN (SELECT chain FROM chains WHERE source = {source:String})
    AND seq >= {start:UInt64} AND seq < {stop:UInt64} AND call_id >= {oldest:String}"""
_EVENTS: Final = f"""
    SELECT record, findings FROM records
    LEFT ANY JOIN (
        SELECT chain, seq, JSONExtractRaw(body, 'findings') AS findings FROM bodies
        WHERE {_RANGE} AND position(body, '"fingerprints"') > 0
    ) AS found USING (chain, seq)
    WHERE {_RANGE} AND kind IN ('call', 'message', 'close', 'findings')
        AND (findings != '' OR (kind = 'call' AND position(record, '"labels"') > 0))
    ORDER BY seq"""


class Sequences(Alerting):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._memory = Memory(context)
        self._next: dict[str, int] = {}  # by source
        self._unseen: list[tuple[str, range]] = []

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        runs = by_source(entries)
        for source, run in runs.items():
            if unseen := range(self._next.get(source, 0), run[0].offset):
                self._unseen.append((source, unseen[-MAX_RECALLED:]))
            self._next[source] = run[-1].offset + 1
        for when, record, body in in_order(filter(_may_matter, run) for run in runs.values()):
            while self._unseen:
                self._recall(*self._unseen[0], when)
                del self._unseen[0]
            try:
                self._judge(record, body)
            except MALFORMED:
                continue
        return self.take()

    def _recall(self, source: str, offsets: range, before: int) -> None:
        store = self.context.store
        wait_until_stored(store, source, offsets.stop)
        oldest = events.id_prefix(before - int(self.context.config.alerts.memory_seconds * 1e6))
        values = {"source": source, "start": offsets.start, "stop": offsets.stop, "oldest": oldest}
        for row in store.stream(_EVENTS, values):
            with suppress(*MALFORMED):
                self._memory.read(record := orjson.loads(row["record"]))
                if not _in_arguments(record):
                    self._memory.returned(record, orjson.loads(row["findings"] or "[]"))

    def _judge(self, record: Record, body: bytes) -> None:
        kind, blocked = record["kind"], record.get("decision") == "block"
        route, target = record.get("route"), record.get("target")
        reads = self._memory.trifecta(record) if kind == "call" and "labels" in record else None
        if reads and not _is_under_control(record):
            untrusted, private = reads
            message = (
                f"It read untrusted content from {untrusted.name} and private data from {private.name}, "
                f"then {'tried to call' if blocked else 'called'} {route}/{target}"
            )
            self.alert(record, "trifecta", (), (untrusted.call, private.call), message=message, classes=())
        if not (body and (kind == "findings" or (record.get("classes") and kind in MESSAGES))):
            return
        findings: list[Findings] = orjson.loads(body).get("findings", [])
        if not _in_arguments(record):
            self._memory.returned(record, findings)
            return
        for origin, classes in self._memory.flows(record, findings).items():
            message = f"A value returned by {origin.name} is in the arguments"
            message += "; the call was blocked" if blocked else ""
            about = (origin.route, route, target)
            self.alert(record, "flow", about, [origin.call], message=message, classes=tuple(sorted(classes)))


def _is_under_control(record: Record) -> bool:
    """Whether the call waits for a person, or containment let it go: it was approved, or its way is known."""
    if (rule := record.get("rule")) in ("approval.required", "connection.required"):
        return True
    return record.get("contained", False) and rule != "approval.denied"


def _may_matter(entry: Entry) -> bool:
    """Spares most events from being parsed."""
    return b'"labels":["' in entry.value or b'"fingerprints":["' in entry.value


def _in_arguments(record: Record) -> bool:
    return record["kind"] == "call" or (record["kind"], record.get("step")) == ("findings", "arguments")
