"""The stage that raises security alerts from events. All of its state is in memory, and bounded."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Final

import orjson

from infra.keys import Keys
from infra.store import Store
from processors.stages.rules.groups import Groups
from processors.stages.rules.memory import Memory
from processors.stages.rules.recall import Recall
from processors.stages.rules.responses import Responder
from schemas import events
from schemas.alerts import RULES, Alert, alert_id, describe
from schemas.bounded import Bounded
from schemas.config.alerts import Alerts
from schemas.control import Control, Subject
from schemas.events import Record
from schemas.log import Entry, Outgoing

MAX_COUNTED: Final = 100_000  # events remembered, so that one that is sent again is not counted again
MAX_TEXT: Final = 1_000

_MESSAGES: Final = ("call", "message", "close")
_ALARMING: Final = ("injection", "secret")  # whatever the policy did with them
# What is not an event is the ledger's to report.
_MALFORMED: Final = (ValueError, LookupError, TypeError, AttributeError)


class Rules:
    def __init__(
        self, settings: Alerts, keys: Keys, store: Store, state: Callable[[Subject], Control | None]
    ) -> None:
        self._recall = Recall(store, settings.memory_seconds)
        self._groups = Groups(settings.group_seconds)
        self._memory = Memory(settings.memory_seconds)
        self._responder = Responder(settings.responses, keys, state)
        self._counted: Bounded[int, None] = Bounded(MAX_COUNTED)

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        runs = defaultdict(list)
        for entry in entries:
            runs[entry.source].append(entry)
        for record, findings in self._recall.before(runs):
            with suppress(*_MALFORMED):
                self._memory.read(record)
                if not _in_arguments(record):
                    self._memory.returned(record, findings)
        # With several gateway workers and no Kafka, one person's calls are in several journals.
        for _, record, body in heapq.merge(*map(_parsed, runs.values()), key=itemgetter(0)):
            try:
                self._judge(record, body)
            except _MALFORMED:
                continue
        return self._groups.take()

    def tick(self) -> Sequence[Outgoing]:
        return self._groups.tick()

    def flush(self) -> Sequence[Outgoing]:
        return self._groups.tick(everything=True)

    def _judge(self, record: Record, body: bytes) -> None:
        kind, rule, classes = record["kind"], record.get("rule", "unnamed"), record.get("classes", ())
        if kind == "definition":
            if rule in RULES:
                self._definition(record, rule)
        elif kind == "refusals" or rule == "deep.missed":
            self._raise(record, rule)
        elif record.get("decision") == "block" and (kind in _MESSAGES or kind == "launch"):
            self._raise(record, rule if kind != "launch" or rule.startswith("launch.") else "launch.refused")
        elif classes and kind in _MESSAGES:
            self._findings(record, classes)
        if kind == "call" and "labels" in record and (reads := self._memory.trifecta(record)):
            untrusted, private = reads
            verb = "tried to call" if record.get("decision") == "block" else "called"
            message = (
                f"It read untrusted content from {untrusted.name} and private data from {private.name}, "
                f"then {verb} {record.get('route')}/{record.get('target')}"
            )
            self._raise(record, "trifecta", message, (), earlier=(untrusted.call, private.call), key=())
        if body and (kind == "findings" or (classes and kind in _MESSAGES)):
            self._follow_values(record, orjson.loads(body).get("findings", ()))

    def _findings(self, record: Record, classes: Sequence[str]) -> None:
        where = "arguments" if record["kind"] == "call" else "result"
        for cls in _ALARMING:
            if cls in classes:
                self._raise(record, f"finding.{cls}", record.get("reason") or f"In the {where}", (cls,))
        if record.get("decision") == "redact" and not set(classes).intersection(_ALARMING):
            self._raise(record, "finding.masked", record.get("reason") or f"In the {where}")

    def _follow_values(self, record: Record, findings: Sequence[events.Findings]) -> None:
        if not _in_arguments(record):
            self._memory.returned(record, findings)
            return
        for origin, classes in self._memory.flows(record, findings).items():
            fate = "; the call was blocked" if record.get("decision") == "block" else ""
            message = f"A value returned by {origin.name} is in the arguments{fate}"
            key = (origin.route, record.get("route"), record.get("target"))
            self._raise(record, "flow", message, sorted(classes), earlier=(origin.call,), key=key)

    def _definition(self, record: Record, rule: str) -> None:
        """Each replica, and each restart, reports the same definition. Its id depends on nothing else."""
        key = (rule, record.get("route"), record.get("target"), record.get("detail", {}).get("digest"))
        if self._first_time(key):
            group = self._groups.begin(key, _alert(alert_id(*key), record, rule, None, None, ()))
            for message in self._responder.respond(group, record):
                self._groups.send(message)

    def _raise(
        self,
        record: Record,
        rule: str,
        message: str | None = None,
        classes: Sequence[str] | None = None,
        *,
        earlier: tuple[str, ...] = (),
        key: tuple[Hashable, ...] | None = None,
    ) -> None:
        """Events are equal when their rule, person, agent and key are: by default, the route and target."""
        if key is None:
            # Anyone can make up targets, and would get an alert for each.
            named = record.get("agent") or record["kind"] == "launch"
            key = (record.get("route", ""), record.get("target", "") if named else "")
        key = (rule, record.get("person", ""), record.get("agent", ""), *key)
        event = (record["call"], record["kind"], record["n"])
        if not self._first_time((key, event)):
            return
        calls = () if record["kind"] == "refusals" else (*dict.fromkeys(earlier), record["call"])
        group = self._groups.join(key, record["time"], calls, record.get("count", 1) if not calls else 1)
        group = group or self._groups.begin(
            key, _alert(alert_id(key, event), record, rule, message, classes, calls)
        )
        for response in self._responder.respond(group, record):
            self._groups.send(response)

    def _first_time(self, fact: Hashable) -> bool:
        new = hash(fact) not in self._counted
        self._counted.put(hash(fact), None)
        return new


def _parsed(entries: Sequence[Entry]) -> Iterator[tuple[int, Record, bytes]]:
    for entry in entries:
        try:
            text, body = events.split(entry.value)
            record = orjson.loads(text)
            time = int(record["time"])
        except _MALFORMED:
            continue
        yield time, record, body


def _in_arguments(record: Record) -> bool:
    return record["kind"] == "call" or (record["kind"], record.get("step")) == ("findings", "arguments")


def _alert(
    identity: str,
    record: Record,
    rule: str,
    message: str | None,
    classes: Sequence[str] | None,
    calls: tuple[str, ...],
) -> Alert:
    return Alert(
        identity,
        rule,
        *describe(rule),
        message=(message or record.get("reason", ""))[:MAX_TEXT],
        person=record.get("person", ""),
        agent=record.get("agent", ""),
        route=record.get("route", ""),
        target=record.get("target", "")[:MAX_TEXT],
        classes=tuple(record.get("classes", ()) if classes is None else classes),
        call_ids=calls,
        count=record.get("count", 1) if record["kind"] == "refusals" else 1,
        time=record["time"],
    )
