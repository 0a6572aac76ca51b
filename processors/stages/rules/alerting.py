"""What the stages that raise security alerts share: reading events, grouping, and automatic responses."""

import heapq
from collections.abc import Hashable, Iterable, Iterator
from fnmatch import fnmatchcase
from operator import itemgetter
from typing import Any, Final

import orjson
from cachetools import FIFOCache

from processors.stages.base import Context
from processors.stages.rules.groups import MAX_GROUPS, Group, Grouping
from schemas import events
from schemas.alerts import Alert, alert_id, describe
from schemas.control import Control, Subject
from schemas.events import MALFORMED, Record
from schemas.log import Entry, Outgoing, Topic

MAX_COUNTED: Final = 100_000  # events remembered, so that one that is sent again is not counted again
MAX_TEXT: Final = 1_000
FRESH_US: Final = 60_000_000
MAX_TARGETS: Final = 5
_MANY: Final = f"More than {MAX_TARGETS} different targets. This alert counts the rest together."


class Alerting(Grouping):
    """All of its state is in memory, and bounded."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counted: FIFOCache[int, None] = FIFOCache(MAX_COUNTED)
        self._begun: FIFOCache[Hashable, list[int]] = FIFOCache(MAX_GROUPS)
        self._imposed: FIFOCache[Subject, Control] = FIFOCache(MAX_GROUPS)  # until the control state has them

    def alert(
        self,
        record: Record,
        rule: str,
        about: tuple[Hashable, ...],
        earlier: Iterable[str] = (),
        **fields: Any,
    ) -> None:
        """Count the event among those of the same rule, person and agent that are `about` the same thing.

        `earlier` are the calls that led up to it, and `fields` replace those that the record would give.
        """
        who = (rule, record.get("person", ""), record.get("agent", ""))
        key, event = (*who, *about), (record["call"], record["kind"], record["n"])
        if self.is_new((key, event)):
            if not (self.find(key, record["time"]) or self._may_begin(who, record["time"])):
                key, fields = (*who, None), fields | {"route": "", "target": "", "message": _MANY}
            tally = record["kind"] == "refusals"
            calls = () if tally else (*dict.fromkeys(earlier), record["call"])
            count = record.get("count", 1) if tally else 1
            group = self.join(key, record["time"], calls, count) or self.begin(
                key, new_alert(alert_id(key, event), record, rule, call_ids=calls, count=count, **fields)
            )
            self.respond(group, record)

    def _may_begin(self, who: Hashable, time: int) -> bool:
        """A caller can make up targets, so it gets only so many groups of one rule at a time."""
        begun = [each for each in self._begun.get(who, ()) if time - each <= self.span]
        if allowed := len(begun) < MAX_TARGETS:
            self._begun[who] = [*begun, time]
        return allowed

    def is_new(self, fact: Hashable) -> bool:
        new = hash(fact) not in self._counted
        self._counted[hash(fact)] = None
        return new

    def respond(self, group: Group, record: Record) -> None:
        """Do whatever `alerts.responses` asks for."""
        alert = group.first
        about_tool = record.get("method") == "tools/call" or record["kind"] == "definition"
        for response in self.context.config.alerts.responses:
            if group.count >= response.after and any(fnmatchcase(alert.rule, g) for g in response.rules):
                if response.action == "suspend" and alert.agent:
                    self._impose(group, "suspension", "action.suspend", agent=alert.agent)
                elif response.action == "quarantine" and about_tool and alert.route and alert.target:
                    self._impose(
                        group, "quarantine", "action.quarantine", route=alert.route, target=alert.target
                    )

    def _impose(self, group: Group, kind: str, rule: str, **about: str) -> None:
        """The version is the event's time, so a replay cannot undo an operator's later decision."""
        subject, time = (kind, *about.values()), group.last_time
        known = filter(None, (self.context.control.get(subject), self._imposed.get(subject)))
        latest = max(known, key=lambda message: message.version, default=None)
        version, now = time, self.context.now()
        if latest and latest.version > now > time > now - FRESH_US:  # a clock that ran ahead dated it
            version = latest.version + 1
        if latest and (latest.version >= version or latest.data.get("active")):
            return
        reason = f"alert {group.first.id} ({group.first.rule})"
        message = Control(subject, version, {"active": True, "reason": reason})
        value = message.encode(self.context.keys.ring("control"))
        self._imposed[subject] = message
        record = events.new_record("action", {**about, "rule": rule, "reason": reason, "time": time})
        record["call"] = events.id_prefix(time) + alert_id(subject, time)[:20]
        self.send(Outgoing(Topic.EVENTS, "", events.encode(record)))
        self.send(Outgoing(Topic.CONTROL, message.key, value))


def new_alert(identity: str, record: Record, rule: str, **fields: Any) -> Alert:
    usual: dict[str, Any] = {name: record.get(name, "") for name in ("person", "agent", "route", "target")}
    usual |= {"message": record.get("reason", ""), "classes": tuple(record.get("classes", ())), **fields}
    usual |= {name: usual[name][:MAX_TEXT] for name in ("message", "target")}
    return Alert(identity, rule, *describe(rule), time=record["time"], **usual)


def in_order(runs: Iterable[Iterable[Entry]]) -> Iterator[tuple[int, Record, bytes]]:
    """Each event's time, record and body. Without Kafka, one person's calls may be in several journals."""
    return heapq.merge(*map(_parsed, runs), key=itemgetter(0))


def _parsed(entries: Iterable[Entry]) -> Iterator[tuple[int, Record, bytes]]:
    for entry in entries:
        try:
            text, body = events.split(entry.value)
            record = orjson.loads(text)
            yield int(record["time"]), record, body
        except MALFORMED:
            continue  # the ledger reports an unreadable event
