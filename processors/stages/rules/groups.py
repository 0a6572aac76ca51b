"""Turns a run of equal events into one alert with a count."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Final

from cachetools import LRUCache

from processors.stages.base import Context, Stage
from schemas.alerts import MAX_CALL_IDS, Alert
from schemas.log import Outgoing

MAX_GROUPS: Final = 20_000
# A group's count is published once it has stood still for a tick, and this often while it grows.
BUSY_TICKS: Final = 10


@dataclass(slots=True)
class Group:
    first: Alert
    count: int
    last_time: int
    call_ids: list[str]
    grew: bool = False  # since the last tick
    ticks: int = 0  # since it was last published

    def update(self) -> Outgoing:
        self.ticks = 0
        ids = tuple(self.call_ids)
        return replace(self.first, count=self.count, last_time=self.last_time, call_ids=ids).outgoing()


class Grouping(Stage):
    """A stage that raises alerts. It publishes their growing counts on its ticks."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._open: LRUCache[Hashable, Group] = LRUCache(MAX_GROUPS)
        self._unpublished: dict[str, Group] = {}
        self._ready: list[Outgoing] = []

    def find(self, key: Hashable, time: int) -> Group | None:
        """The group that an event of this time would join."""
        group = self._open.get(key)
        return group if group and time - group.first.time <= self.span else None

    @property
    def span(self) -> float:
        return self.context.config.alerts.group_seconds * 1e6

    def join(self, key: Hashable, time: int, call_ids: tuple[str, ...] = (), count: int = 1) -> Group | None:
        """Count an event in its group, if one is open."""
        if (group := self.find(key, time)) is None:
            return None
        group.count += count
        group.last_time = max(group.last_time, time)
        group.grew = True
        for call in call_ids:
            if len(group.call_ids) < MAX_CALL_IDS and call not in group.call_ids:
                group.call_ids.append(call)
        self._unpublished[group.first.id] = group
        return group

    def begin(self, key: Hashable, alert: Alert) -> Group:
        self._open[key] = group = Group(alert, alert.count, alert.time, list(alert.call_ids))
        self.send(alert.outgoing())
        return group

    def send(self, message: Outgoing) -> None:
        self._ready.append(message)

    def take(self) -> list[Outgoing]:
        """What is to be published at once."""
        ready, self._ready = self._ready, []
        return ready

    def tick(self) -> list[Outgoing]:
        for identity, group in list(self._unpublished.items()):
            group.ticks += 1
            if not group.grew or group.ticks >= BUSY_TICKS:
                self.send(self._unpublished.pop(identity).update())
            group.grew = False
        return self.take()

    def finish(self) -> list[Outgoing]:
        updates = [self._unpublished.pop(identity).update() for identity in list(self._unpublished)]
        return [*self.take(), *updates]
