"""An operator's view of tool definitions, and what they can do about tools and agents.

Each action is recorded, with who took it, before it takes effect.
"""

import difflib
import json
import os
import pwd
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from console.output import printable
from detectors import Scanner
from gateway.catalogue.definitions import Definition
from gateway.inspection.sealing import Sealer
from infra.control import ControlState
from infra.keys import Keys
from infra.log import open_log
from schemas import events
from schemas.config import Config
from schemas.control import Control
from schemas.errors import CustomsError
from schemas.log import Log, Topic

MAX_REASON_CHARACTERS = 1000

_URGENCY = ("poisoned", "changed", "pending", "quarantined", "pinned")


@dataclass(frozen=True)
class ToolState:
    route: str
    tool: str
    person: str  # the issuer and the person, where the upstream knows who is asking; else empty
    state: str  # pinned, changed, pending, poisoned or quarantined
    pinned: str  # the digest of what agents get, or empty
    waiting: str  # the digest of what waits for review, or empty
    time: datetime


def distinct(states: Iterable[ToolState]) -> dict[ToolState, int]:
    """Each different state once, the most urgent first, with how many people's catalogues are in it."""
    alike = defaultdict(list)
    for each in states:
        alike[_URGENCY.index(each.state), each.route, each.tool, each.pinned, each.waiting].append(each)
    return {
        max(group, key=lambda each: each.time): sum(bool(each.person) for each in group)
        for _, group in sorted(alike.items())
    }


class Review:
    """Reads the control state, and records and publishes an operator's decisions."""

    def __init__(self, config: Config, control: ControlState, log: Log) -> None:
        self.config, self._control, self._log = config, control, log

    def tools(self) -> list[ToolState]:
        control = self._control
        known = {message.subject[1:] for matter in ("pin", "seen") for message in control.all(matter)}
        unlisted = {m.subject[1:] for m in control.all("quarantine")} - {about[:2] for about in known}
        states = [self._state(*about) for about in sorted(known | {(*about, "") for about in unlisted})]
        return [state for state in states if state.pinned or state.waiting or state.state == "quarantined"]

    def tool(self, route: str, tool: str) -> list[ToolState]:
        """One tool's states: one for each person, where the upstream knows who is asking."""
        return [state for state in self.tools() if (state.route, state.tool) == (route, tool)]

    def _state(self, route: str, tool: str, person: str) -> ToolState:
        pin, seen = (self._control.get((matter, route, tool, person)) for matter in ("pin", "seen"))
        quarantine = self._control.get(("quarantine", route, tool))
        pinned = pin.data["digest"] if pin else ""
        waiting = seen.data["digest"] if seen and seen.data["digest"] != pinned else ""
        state = seen.data["state"] if seen and waiting else "pinned"
        latest = max(abs(message.version) for message in (pin, seen, quarantine) if message)
        state = "quarantined" if quarantine and quarantine.data["active"] else state
        return ToolState(
            route, tool, person, state, pinned, waiting, datetime.fromtimestamp(latest / 1e6, UTC)
        )

    def _lines(self, digest: str) -> list[str]:
        """The whole definition as the model would get it, with hidden characters made visible."""
        if not digest:
            return []
        definition = Definition.from_control(self._control, Sealer(Keys(self.config).ring("seal")), digest)
        if definition is None:
            raise CustomsError(f"the definition {digest} cannot be opened with this machine's seal keys")
        text = json.dumps(definition.value, indent=2, sort_keys=True, ensure_ascii=False)
        return [printable(line) for line in text.split("\n")]

    def diff(self, state: ToolState) -> list[str]:
        """The waiting definition against the pinned one: every line, behind `+`, `-` or a space."""
        old, new = [], self._lines(state.waiting or state.pinned)
        with suppress(CustomsError):  # after `keys reset seal`, the whole definition shows as new
            old = self._lines(state.pinned)
        changes = list(difflib.unified_diff(old, new, lineterm="", n=len(old) + len(new)))[3:]
        return changes or [f" {line}" for line in new]

    async def approve(self, route: str, tool: str, digest: str, by: str) -> None:
        """Pins this very definition, for each person whose upstream offers it."""
        states = [state for state in self.tool(route, tool) if state.waiting == digest]
        if not digest or not states:
            raise CustomsError(
                f"no definition {digest} of {route}/{tool} waits for review; see `customs tools list`"
            )
        await self.record("approve", by, route=route, target=tool, detail={"digest": digest})
        await self._control.publish(
            *(Control.decision("pin", route, tool, s.person, digest=digest) for s in states)
        )

    async def quarantine(self, route: str, tool: str, active: bool, by: str, reason: str = "") -> None:
        reason = await self.record(
            "quarantine" if active else "release", by, reason, route=route, target=tool
        )
        await self._control.publish(Control.decision("quarantine", route, tool, active=active, reason=reason))

    async def suspend(self, agent: str, active: bool, by: str, reason: str = "") -> None:
        reason = await self.record("suspend" if active else "resume", by, reason, agent=agent)
        await self._control.publish(Control.decision("suspension", agent, active=active, reason=reason))

    def suspensions(self) -> dict[str, str]:
        return {m.subject[1]: m.data["reason"] for m in self._control.all("suspension") if m.data["active"]}

    async def record(self, action: str, by: str, reason: str = "", **fields: Any) -> str:
        """Records an action, and returns its reason as it was recorded: masked."""
        reason = reason and Scanner(self.config.classes).mask_text(reason)[:MAX_REASON_CHARACTERS]
        await self._append("action", rule=f"action.{action}", person=by, reason=reason, **fields)
        return reason

    async def erase(self, person: str, signed: str, **detail: Any) -> str:
        """Records a signed rule of erasure and tells every replica. Returns the event's id."""
        event_id = await self._append("erasure", person=person, detail={"signed": signed, **detail})
        await self._control.publish(Control.decision("erasure", event_id, signed=signed))
        return event_id

    async def _append(self, kind: events.EventKind, **fields: Any) -> str:
        record = events.new_record(kind, fields)
        await self._log.append(Topic.EVENTS, record["person"], events.encode(record))
        return record["call"]


@asynccontextmanager
async def reviewing(config: Config) -> AsyncIterator[Review]:
    async with open_log(config) as log, ControlState(config, Keys(config), log) as control:
        yield Review(config, control, log)


def local_operator() -> str:
    """Who runs this command, as the operating system knows them."""
    return f"{pwd.getpwuid(os.getuid()).pw_name}@{socket.gethostname()}"
