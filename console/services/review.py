"""An operator's view of tool definitions, and what they can do about tools and agents.

Each action is recorded, with who took it, before it takes effect.
"""

import difflib
import json
import os
import pwd
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from console.output import printable
from detectors import Scanner
from gateway.audit import Recorder
from gateway.definitions import Definition
from gateway.sealing import Sealer
from infra.control import ControlState
from infra.keys import Keys
from infra.log import open_log
from schemas.config import Config
from schemas.control import Control
from schemas.errors import CustomsError
from schemas.log import Log

MAX_REASON_CHARACTERS = 1000


@dataclass(frozen=True)
class ToolState:
    route: str
    tool: str
    person: str  # the issuer and the person, where the upstream knows who is asking; else empty
    state: str  # pinned, changed, pending, poisoned or quarantined
    pinned: str  # the digest of what agents get, or empty
    waiting: str  # the digest of what waits for review, or empty
    time: datetime


class Review:
    def __init__(self, config: Config, control: ControlState, log: Log) -> None:
        self._config, self._control = config, control
        self._recorder = Recorder(config, log)

    def tools(self) -> list[ToolState]:
        control = self._control
        known = {message.subject[1:] for matter in ("pin", "seen") for message in control.all(matter)}
        unlisted = {m.subject[1:] for m in control.all("quarantine")} - {about[:2] for about in known}
        states = [self._state(*about) for about in sorted(known | {(*about, "") for about in unlisted})]
        return [state for state in states if state.pinned or state.waiting or state.state == "quarantined"]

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

    def lines(self, digest: str) -> list[str]:
        """The whole definition as the model would get it, with hidden characters made visible."""
        if not digest:
            return []
        definition = Definition.from_control(self._control, Sealer(Keys(self._config).ring("seal")), digest)
        if definition is None:
            raise CustomsError(f"the definition {digest} cannot be opened with this machine's seal keys")
        text = json.dumps(definition.value, indent=2, sort_keys=True, ensure_ascii=False)
        return [printable(line) for line in text.split("\n")]

    def diff(self, state: ToolState) -> list[str]:
        """Every line, each behind `+`, `-` or a space."""
        old, new = self.lines(state.pinned), self.lines(state.waiting or state.pinned)
        changes = list(difflib.unified_diff(old, new, lineterm="", n=len(old) + len(new)))[3:]
        return changes or [f" {line}" for line in new]

    async def approve(self, route: str, tool: str, digest: str, by: str) -> None:
        """Pins this very definition, for each person whose upstream offers it."""
        states = [
            state
            for state in self.tools()
            if (state.route, state.tool, state.waiting) == (route, tool, digest)
        ]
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
        """Returns the reason as it was recorded: masked."""
        reason = reason and Scanner(self._config.classes).mask_text(reason)[:MAX_REASON_CHARACTERS]
        await self._recorder.event(
            "action", {"rule": f"action.{action}", "person": by, "reason": reason, **fields}
        )
        return reason


@asynccontextmanager
async def reviewing(config: Config) -> AsyncIterator[Review]:
    async with open_log(config) as log, ControlState(config, Keys(config), log) as control:
        yield Review(config, control, log)


def local_operator() -> str:
    """Who runs this command, as the operating system knows them."""
    return f"{pwd.getpwuid(os.getuid()).pw_name}@{socket.gethostname()}"
