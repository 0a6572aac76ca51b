"""The stage that raises the security alerts which one event is enough for."""

from collections.abc import Sequence
from typing import Final

from processors.stages.base import by_source
from processors.stages.rules.alerting import Alerting, in_order, new_alert
from schemas.alerts import RULES, alert_id
from schemas.events import MALFORMED, MESSAGES, Record
from schemas.log import Entry, Outgoing

_ALARMING: Final = ("injection", "secret")  # whatever the policy did with them


class Rules(Alerting):
    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        for _, record, _ in in_order(by_source(entries).values()):
            try:
                self._judge(record)
            except MALFORMED:
                continue
        return self.take()

    def _judge(self, record: Record) -> None:
        kind, rule, classes = record["kind"], record.get("rule", "unnamed"), record.get("classes", ())
        # Anyone can make up targets, and would get an alert for each.
        named = record.get("agent") or kind == "launch"
        about = (record.get("route", ""), record.get("target", "") if named else "")
        if kind == "definition":
            if rule in RULES:
                self._definition(record, rule)
        elif rule == "approval.required" and "approval" in record:
            self._approval(record, rule)
        elif kind == "refusals":
            self.alert(record, rule, about)
        elif rule == "deep.missed":
            self.alert(record, rule, about, message=f"Found after the call had passed: {', '.join(classes)}")
        elif record.get("decision") == "block" and (kind in MESSAGES or kind == "launch"):
            self.alert(
                record, rule if kind != "launch" or rule.startswith("launch.") else "launch.refused", about
            )
        elif classes and kind in MESSAGES:
            message = record.get("reason") or f"In the {'arguments' if kind == 'call' else 'result'}"
            alarming = [cls for cls in _ALARMING if cls in classes]
            for cls in alarming:
                self.alert(record, f"finding.{cls}", about, message=message, classes=(cls,))
            if record.get("decision") == "redact" and not alarming:
                self.alert(record, "finding.masked", about, message=message)

    def _approval(self, record: Record, rule: str) -> None:
        """One alert for each request, with its link, however often the call is repeated."""
        if self.is_new(key := (rule, record["approval"])):
            link = f"{self.context.config.base_url}/me/approvals/{record['approval']}"
            facts = {"message": f"{link} ({record.get('reason')})", "call_ids": (record["call"],)}
            self.respond(self.begin(key, new_alert(alert_id(*key), record, rule, **facts)), record)

    def _definition(self, record: Record, rule: str) -> None:
        """Replicas may report the same definition, so its alert's id depends on nothing else.

        One that was withdrawn and has returned counts as a further event.
        """
        detail = record.get("detail", {})
        key = (rule, record.get("route"), record.get("target"), detail.get("digest"))
        occasion = (*key, detail["returns"]) if "returns" in detail else key
        if self.is_new(occasion):
            group = self.join(key, record["time"]) if occasion != key else None
            self.respond(group or self.begin(key, new_alert(alert_id(*occasion), record, rule)), record)
