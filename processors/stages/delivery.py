"""The stages that carry alerts to ClickHouse, and alerts and audit rows to each sink."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import orjson
from cachetools import LRUCache

from infra.tls import client_context
from processors.evidence.verifier import iso
from processors.sinks import ROWS_AT_ONCE, Refused, Sender
from processors.stages.base import Context, Stage, by_source
from processors.stages.ledger import wait_until_stored
from processors.stages.rules.alerting import in_order
from processors.stages.rules.groups import MAX_GROUPS, Grouping
from schemas import events
from schemas.alerts import TOPICS, Alert, alert_id, latest
from schemas.chain import DAY_US
from schemas.config import Config
from schemas.log import Entry, Outgoing

logger = logging.getLogger(__name__)

MAX_AGE_US: Final = DAY_US  # so that a new sink is not sent a month of alerts
UNENDED_US: Final = 300_000_000  # a call that has not ended by then is sent as it stands
SWEEP_US: Final = 60_000_000
IDS_AT_ONCE: Final = 2000

_ENDED: Final = "SELECT * FROM calls WHERE call_id IN {ids:Array(String)} ORDER BY call_id"
_CHAINS: Final = "chain IN (SELECT chain FROM chains WHERE source = {source:String})"
_UNENDED: Final = f"""SELECT call_id FROM calls
    WHERE call_id >= {{since:String}} AND call_id < {{until:String}} AND outcome = 'unknown' AND {_CHAINS}"""
_TIME_BEFORE: Final = f"""SELECT JSONExtractInt(record, 'time') FROM records
    WHERE {_CHAINS} AND seq = {{before:UInt64}}"""


class AlertTable(Stage):
    topics = TOPICS

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        if rows := [each.row() | {"ocsf": orjson.dumps(each.finding())} for each in latest(entries).values()]:
            self.context.store.insert("alerts", {column: [row[column] for row in rows] for column in rows[0]})
        return ()


class _Delivery(Grouping):
    """Waits for one sink for as long as that takes. Whatever it gives up on, it raises an alert about."""

    may_lag = sends_out = True
    retry_seconds = (0.5, 1, 2, 4, 8, 15, 30)

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(context)
        self._name = name

    def check(self, config: Config) -> None:
        if tls := Sender(config, self._name, 0).sink.tls:
            client_context(tls)

    def _sender(self) -> Sender:
        return Sender(self.context.config, self._name, self.context.now())

    @contextmanager
    def _noting_refusal(self, since: int, option: str = "") -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            self._give_up("sink.refused", f"{refusal}.", since, option)

    def _give_up(self, rule: str, why: str, since: int, option: str = "") -> None:
        message = f"{why} To send again: customs resend {self._name} --since {iso(since)[:19]}Z{option}"
        if not self.join(rule, now := self.context.now()):
            logger.error("%s", message)
            identity, title = alert_id(rule, self._name, since, option), "A sink did not get everything"
            alert = Alert(identity, rule, "high", title, message, "pipeline", target=self._name, time=now)
            self.begin(rule, alert)


class AlertDelivery(_Delivery):
    """Sends an alert when it is raised, and again each time its count has doubled."""

    topics = TOPICS

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(name, context)
        self._sent: LRUCache[str, int] = LRUCache(MAX_GROUPS)

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        for alert in sorted(latest(entries).values(), key=lambda each: each.time):
            sender = self._sender()
            if not sender.wants(alert) or alert.count < 2 * self._sent.get(alert.id, 0):
                continue
            if max(alert.time, alert.last_time) < self.context.now() - MAX_AGE_US:
                self._give_up("sink.skipped", "Alerts more than a day old are not sent.", alert.time)
            else:
                with self._noting_refusal(alert.time):
                    sender.send_alert(alert)
            self._sent[alert.id] = alert.count
        return self.take()


class CallDelivery(_Delivery):
    """Sends each call's audit row, from the store, once the call has ended or has long failed to."""

    gather_seconds = 1

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(name, context)
        self._swept: dict[str, int] = {}  # by source: the time up to which unended calls were looked for
        self._sent: set[str] = set()  # of the batch in hand, which an outage brings back

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        for source, run in by_source(entries).items():
            if not (found := list(in_order([run]))):
                continue
            wait_until_stored(self.context.store, source, run[-1].offset + 1)
            if source not in self._swept:
                values = {"source": source, "before": max(0, run[0].offset - 1)}
                self._swept[source] = self.context.store.value(_TIME_BEFORE, values) or found[0][0]
            overdue = self._swept[source] - UNENDED_US  # it comes from a spool, after the sweep for its time
            self._send(
                [
                    str(record.get("call"))
                    for time, record, _ in found
                    if record.get("kind") in ("call", "close") and ("outcome" in record or time < overdue)
                ]
            )
            self._sweep(source, min(found[-1][0], self.context.now()))
        self._sent.clear()
        return self.take()

    def tick(self) -> list[Outgoing]:
        for source in self.caught_up & self._swept.keys():
            self._sweep(source, self.context.now())
        self._sent.clear()
        return super().tick()

    def _sweep(self, source: str, time: int) -> None:
        if time - self._swept[source] >= SWEEP_US:
            since, until = (events.id_prefix(each - UNENDED_US) for each in (self._swept[source], time))
            rows = self.context.store.query(_UNENDED, {"source": source, "since": since, "until": until})
            self._send([row["call_id"] for row in rows])
            self._swept[source] = time

    def _send(self, calls: list[str]) -> None:
        calls = sorted(set(calls) - self._sent)
        for start in range(0, len(calls), IDS_AT_ONCE):
            rows = self.context.store.query(_ENDED, {"ids": calls[start : start + IDS_AT_ONCE]})
            for some in (rows[at : at + ROWS_AT_ONCE] for at in range(0, len(rows), ROWS_AT_ONCE)):
                with self._noting_refusal(int(some[0]["time"].timestamp() * 1e6), " --calls"):
                    self._sender().send_calls(some)
                self._sent.update(row["call_id"] for row in some)
