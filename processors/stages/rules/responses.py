"""What an alert may do by itself, where the configuration asks for it."""

from collections.abc import Callable, Iterator

from infra.keys import Keys
from processors.stages.rules.groups import MAX_GROUPS, Group
from schemas import events
from schemas.alerts import alert_id
from schemas.bounded import Bounded
from schemas.config.alerts import Response
from schemas.control import Control, Subject
from schemas.globs import Globs
from schemas.log import Outgoing, Topic


class Responder:
    def __init__(
        self, responses: list[Response], keys: Keys, state: Callable[[Subject], Control | None]
    ) -> None:
        self._responses = [(Globs.of(response.rules), response) for response in responses]
        self._keys, self._state = keys, state
        self._sent: Bounded[Subject, Control] = Bounded(
            MAX_GROUPS
        )  # the state learns of these a little later

    def respond(self, group: Group, record: events.Record) -> Iterator[Outgoing]:
        alert = group.first
        about_tool = record.get("method") == "tools/call" or record["kind"] == "definition"
        for rules, response in self._responses:
            if alert.rule not in rules or group.count < response.after:
                continue
            if response.action == "suspend" and alert.agent:
                yield from self._impose(("suspension", alert.agent), "action.suspend", group)
            elif response.action == "quarantine" and about_tool and alert.route and alert.target:
                yield from self._impose(("quarantine", alert.route, alert.target), "action.quarantine", group)

    def _impose(self, subject: Subject, rule: str, group: Group) -> Iterator[Outgoing]:
        """The version is the event's time, so a replay cannot undo an operator's later decision."""
        alert, time = group.first, group.last_time
        known = filter(None, (self._state(subject), self._sent.get(subject)))
        latest = max(known, key=lambda message: message.version, default=None)
        if latest and (latest.version >= time or latest.data.get("active")):
            return
        reason = f"alert {alert.id} ({alert.rule})"
        message = Control(subject, time, {"active": True, "reason": reason})
        value = message.encode(self._keys.ring("control"))
        self._sent.put(subject, message)
        about = dict(zip(("agent",) if len(subject) == 2 else ("route", "target"), subject[1:], strict=True))
        record = events.new_record("action", {**about, "rule": rule, "reason": reason, "time": time})
        record["call"] = f"{time // 1000:012x}{alert_id(subject, time)[:20]}"
        yield Outgoing(Topic.EVENTS, "", events.encode(record))
        yield Outgoing(Topic.CONTROL, message.key, value)
