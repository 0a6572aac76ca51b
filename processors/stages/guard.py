"""The stage that watches the control topic.

Every replica ignores what is forged, stale or a tombstone. This raises the alert, and publishes the good
message again, since compaction keeps only the last value of each key.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Final

from processors.stages.base import Context
from processors.stages.rules.groups import Grouping
from schemas.alerts import Alert, alert_id, describe
from schemas.control import Control, Subject
from schemas.log import Entry, Outgoing, Topic

# An emptied topic sends nothing that would prompt a repair.
REPAIR_TICKS: Final = 300

_ADVICE: Final = {
    "control.forged": "Either someone else can write to the topic, or a replica has other control keys.",
    "control.tombstone": "Someone else can write to the topic.",
    "control.stale": "Either it was replayed, or it was delayed behind a newer decision.",
}


class Guard(Grouping):
    topics = (Topic.CONTROL,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._versions: dict[str, int] = {}  # the highest before `_next`, by key
        self._next = 0
        self._repair_in = 0

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        secrets = self.context.keys.ring("control")
        if entries[0].offset != self._next:
            earlier = [
                entry for entry in self.context.read(Topic.CONTROL) if entry.offset < entries[0].offset
            ]
            self._versions, self._repair_in = {}, 0
            for entry in earlier:
                self._fault(entry, secrets)
        for entry in entries:
            if rule := self._fault(entry, secrets):
                self._alert(rule, entry)
                self._repair_in = 0
        self._next = entries[-1].offset + 1
        return self.take()

    def tick(self) -> list[Outgoing]:
        repairs = []
        if self._repair_in <= 0:
            repairs, self._repair_in = self._repairs(), REPAIR_TICKS
        self._repair_in -= 1
        return [*repairs, *super().tick()]

    def _fault(self, entry: Entry, secrets: list[bytes]) -> str | None:
        if not entry.value:
            return "control.tombstone"
        if (message := _authentic(entry, secrets)) is None:
            return "control.forged"
        if message.version < self._versions.get(message.key, message.version):
            return "control.stale"
        self._versions[message.key] = message.version
        return None

    def _alert(self, rule: str, entry: Entry) -> None:
        if not self.join(rule, self.context.now()):
            identity = alert_id(rule, entry.source, entry.offset, sha256(entry.value).hexdigest())
            message = f"It is at offset {entry.offset} of {entry.source}. {_ADVICE[rule]}"
            self.begin(rule, Alert(identity, rule, *describe(rule), message))

    def _repairs(self) -> list[Outgoing]:
        """Each subject's winning message that is not the last under its key."""
        secrets = self.context.keys.ring("control")
        messages = self.context.control.all()
        last: dict[str, int | None] = {}
        for entry in self.context.read(Topic.CONTROL):
            if message := _authentic(entry, secrets):
                messages.append(message)
                last[message.key] = message.version
            else:
                last[entry.key] = None
        messages.sort(key=lambda each: each.version)
        winners: dict[Subject, Control] = {each.subject: each for each in messages}
        lost = [each for each in winners.values() if last.get(each.key) != each.version]
        return [Outgoing(Topic.CONTROL, each.key, each.encode(secrets)) for each in lost]


def _authentic(entry: Entry, secrets: list[bytes]) -> Control | None:
    """A real message under another's key is a way to have that other compacted away."""
    try:
        message = Control.decode(entry.value, secrets)
    except ValueError:
        return None
    return message if entry.key in ("", message.key) else None
