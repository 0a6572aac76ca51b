"""An operator's view of tool definitions, and what they can do about tools and agents.

Each action is recorded, with who took it, before it takes effect.
"""

import difflib
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Final

from console.output import printable
from detectors import Scanner
from gateway.catalogue.definitions import Definition
from gateway.inspection.sealing import Sealer
from infra.control import ControlState
from infra.keys import Keys
from infra.log import open_log
from schemas import events
from schemas.alerts import alert_id
from schemas.config import Config
from schemas.control import Control, Subject, SubjectKind
from schemas.errors import CustomsError
from schemas.log import Log, Topic

MAX_REASON_CHARACTERS = 1000

_URGENCY = ("poisoned", "changed", "pending", "quarantined", "rejected", "pinned")
_SUSPENSIONS: Final[dict[str, SubjectKind]] = {"agent": "suspension", "person": "person_suspension"}


class NotWaiting(CustomsError):
    """The definition that was decided on no longer waits for review."""


@dataclass(frozen=True)
class ToolState:
    route: str
    tool: str
    person: str  # the issuer and the person, where the upstream knows who is asking; else empty
    state: str  # pinned, changed, pending, poisoned, rejected or quarantined
    pinned: str  # the digest of what agents get, or empty
    waiting: str  # the digest of what waits for review, or empty
    time: datetime
    rejected: str  # the digest of what was offered and rejected, or empty
    poisoned: bool  # whether what waits, or was rejected, holds injected instructions


@dataclass(frozen=True)
class Suspension:
    by: str  # empty for an automatic response, and for a suspension by version 0.1
    time: datetime
    reason: str


def _time_of(message: Control) -> datetime:
    return datetime.fromtimestamp(message.data.get("time", abs(message.version)) / 1e6, UTC)


def distinct(states: Iterable[ToolState]) -> dict[ToolState, int]:
    """Each different state once, the most urgent first, with how many people's catalogues are in it."""
    alike = defaultdict(list)
    for each in states:
        digests = (each.pinned, each.waiting, each.rejected)
        alike[_URGENCY.index(each.state), each.route, each.tool, digests].append(each)
    return {
        max(group, key=lambda each: each.time): sum(bool(each.person) for each in group)
        for _, group in sorted(alike.items())
    }


@dataclass
class Review:
    """Reads the control state, and records and publishes an operator's decisions."""

    config: Config
    _control: ControlState
    _log: Log

    def tools(self, *named: str) -> list[ToolState]:
        """The states of every tool, or of the one named: one for each person, if the server knows them."""
        control = self._control
        known = {message.subject[1:] for kind in ("pin", "seen") for message in control.all(kind)}
        unlisted = {m.subject[1:] for m in control.all("quarantine")} - {about[:2] for about in known}
        subjects = known | {(*about, "") for about in unlisted}
        states = [self._state(*about) for about in sorted(subjects) if about[: len(named)] == named]
        return [state for state in states if state.pinned or state.state != "pinned"]

    def _state(self, route: str, tool: str, person: str) -> ToolState:
        pin, seen = (self._control.get((kind, route, tool, person)) for kind in ("pin", "seen"))
        quarantine = self._control.get(("quarantine", route, tool))
        pinned = pin.data["digest"] if pin else ""
        offer = (
            seen.data if seen and seen.data["digest"] != pinned and seen.data["state"] != "withdrawn" else {}
        )
        waiting, rejected = ("", offer["digest"]) if offer.get("rejected") else (offer.get("digest", ""), "")
        state = offer["state"] if waiting else "rejected" if rejected and not pinned else "pinned"
        state = "quarantined" if quarantine and quarantine.data["active"] else state
        time = max(_time_of(message) for message in (pin, seen, quarantine) if message)
        poisoned = offer.get("state") == "poisoned"
        return ToolState(route, tool, person, state, pinned, waiting, time, rejected, poisoned)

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
        old, new = [], self._lines(state.waiting or state.rejected or state.pinned)
        with suppress(CustomsError):  # after `keys reset seal`, the whole definition shows as new
            old = self._lines(state.pinned)
        changes = list(difflib.unified_diff(old, new, lineterm="", n=len(old) + len(new)))[3:]
        return changes or [f" {line}" for line in new]

    async def decide(
        self, route: str, tool: str, digest: str, approve: bool, by: str, reason: str = ""
    ) -> None:
        """Pins this very definition, or rejects it, for each person whose upstream offers it.

        Deciding the same again does nothing. Raises `NotWaiting` if the definition is no longer on offer.
        """
        states = self.tools(route, tool) if digest else []
        open_to = [it for it in states if digest in (it.waiting, it.rejected if approve else "")]
        offers = [seen for it in open_to if (seen := self._control.get(("seen", route, tool, it.person)))]
        if not offers:
            if any(digest == (it.pinned if approve else it.rejected) for it in states):
                return
            raise NotWaiting(
                f"no definition {digest} of {route}/{tool} waits for review; see `customs tools list`"
            )
        # The id of the definition's first alert, which this decision resolves.
        alert = alert_id(f"definition.{offers[0].data['state']}", route, tool, digest)
        detail = {"digest": digest, "alert": alert}
        await self.record(
            "approve" if approve else "reject", by, reason, route=route, target=tool, detail=detail
        )
        pins = (Control.decision("pin", *seen.subject[1:], digest=digest) for seen in offers)
        refusals = (
            Control.decision("seen", *seen.subject[1:], **seen.data, rejected=True) for seen in offers
        )
        await self._control.publish(*(pins if approve else refusals))

    async def quarantine(self, route: str, tool: str, active: bool, by: str, reason: str = "") -> None:
        await self.record("quarantine" if active else "release", by, reason, route=route, target=tool)
        await self._impose("quarantine", (route, tool), active, by, reason)

    async def suspend(self, kind: str, name: str, active: bool, by: str, reason: str = "") -> None:
        """Suspends or resumes an `agent` or a `person`."""
        about: dict[str, Any] = {"agent": name} if kind == "agent" else {"detail": {"person": name}}
        await self.record("suspend" if active else "resume", by, reason, **about)
        await self._impose(_SUSPENSIONS[kind], (name,), active, by, reason)

    async def _impose(self, kind: SubjectKind, about: Subject, active: bool, by: str, reason: str) -> None:
        data = {"active": active, "reason": self.masked(reason), "by": by, "time": events.now()}
        await self._control.publish(Control.decision(kind, *about, **data))

    def suspensions(self) -> dict[tuple[str, str], Suspension]:
        """Those in force, by `agent` or `person` and name."""
        return {
            (kind, message.subject[1]): Suspension(data.get("by", ""), _time_of(message), data["reason"])
            for kind, subject in _SUSPENSIONS.items()
            for message in self._control.all(subject)
            if (data := message.data)["active"]
        }

    def masked(self, note: str) -> str:
        """An operator's note as it is recorded: with the detectors' findings masked, and cut to length."""
        note = "\n".join(note.strip().splitlines())
        return note and self._scanner.mask_text(note)[:MAX_REASON_CHARACTERS]

    def caution(self, note: str) -> str:
        """What to tell whoever wrote a note, if it is not recorded as they wrote it."""
        same = self.masked(note).splitlines() == note.strip().splitlines()
        return "" if same else f"The record keeps no detected values, so the note reads: {self.masked(note)}"

    @cached_property
    def _scanner(self) -> Scanner:
        return Scanner(self.config.classes)

    async def record(self, action: str, by: str, reason: str = "", **fields: Any) -> str:
        """Records an action, and returns its event's id."""
        fields |= {"rule": f"action.{action}", "person": by, "reason": self.masked(reason)}
        return await self._append("action", **fields)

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
