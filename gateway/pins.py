"""Which definition of each tool agents get: the pinned one, until a person approves another."""

import asyncio
from collections.abc import Iterable
from typing import Literal

from detectors import TooManyFindings
from gateway.audit import Recorder
from gateway.definitions import Definition
from gateway.imitation import Imitations
from gateway.inspection import Inspector
from gateway.rates import Bucket
from gateway.refusal import Refusal
from gateway.sealing import Sealer
from infra.control import ControlState
from schemas.bounded import Bounded
from schemas.config.routes import Route
from schemas.control import Control

MAX_CACHED_DEFINITIONS = 50_000
MAX_DEFINITION_BYTES = 512 * 1024
# What a server that keeps inventing definitions can add to the control topic, in each worker.
NEW_DEFINITIONS_BURST, NEW_DEFINITIONS_PER_SECOND = 50_000, 5

State = Literal["pinned", "changed", "pending", "poisoned"]

_REASONS: dict[State, str] = {
    "pinned": "pinned on first sight",
    "changed": "its definition has changed; see `customs tools diff`",
    "pending": "it waits for `customs tools approve`",
    "poisoned": "its definition holds instructions aimed at the model; see `customs tools diff`",
}


class Pins:
    """One route's pins. `scope` is the person where the upstream knows who is asking, else empty."""

    def __init__(
        self,
        name: str,
        route: Route,
        control: ControlState,
        recorder: Recorder,
        inspector: Inspector,
        sealer: Sealer,
        imitations: Imitations,
    ) -> None:
        self._name, self._route = name, route
        self._control, self._recorder = control, recorder
        self._inspector, self._sealer, self._imitations = inspector, sealer, imitations
        self._by_text: Bounded[bytes, Definition] = Bounded(MAX_CACHED_DEFINITIONS)
        self._by_digest: Bounded[str, Definition] = Bounded(MAX_CACHED_DEFINITIONS)
        self._poisoned: Bounded[str, bool] = Bounded(MAX_CACHED_DEFINITIONS)
        self._allowance = Bucket(NEW_DEFINITIONS_BURST, NEW_DEFINITIONS_PER_SECOND)

    def check_quarantine(self, tool: str) -> None:
        quarantine = self._control.get(("quarantine", self._name, tool))
        if quarantine and quarantine.data["active"]:
            raise Refusal("tool.quarantined", f"the tool {tool} is in quarantine")

    def served(self, scope: str, tool: str, live: Definition | None) -> Definition | None:
        """What agents get, or None for a tool that the server never listed. Raises if it is withheld."""
        self.check_quarantine(tool)
        pin = self._control.get(("pin", self._name, tool, scope))
        if pin and (pinned := self._definition(pin.data["digest"])):
            return pinned
        seen = self._control.get(("seen", self._name, tool, scope))
        if seen and seen.data["state"] == "poisoned":
            raise Refusal("tool.poisoned", f"the tool {tool} is withheld: {_REASONS['poisoned']}")
        if pin or live or self._route.pinning == "review":
            raise Refusal("tool.unapproved", f"the tool {tool} is withheld: {_REASONS['pending']}")
        return None

    async def observe(self, scope: str, texts: Iterable[bytes]) -> dict[str, Definition]:
        """Take note of what the server lists. Whatever is new is durable on return."""
        tools: dict[str, Definition] = {}
        for tool in self._read(texts):
            tools.setdefault(tool.name, tool)
        if unknown := [tool for tool in tools.values() if not self._is_known(scope, tool)]:
            await asyncio.to_thread(self._examine, unknown)
            await self._report(scope, [tool for tool in unknown if not self._is_known(scope, tool)])
        for route, tool, reason in self._imitations.among(self._name, tools.values()):
            await self._record(route, tool, "imitation", self._inspector.quote(reason))
        return tools

    def _read(self, texts: Iterable[bytes]) -> Iterable[Definition]:
        for text in texts:
            try:
                yield self._by_text.get(text) or self._by_text.put(text, Definition(text))
            except ValueError:
                continue

    def _definition(self, digest: str) -> Definition | None:
        if digest not in self._by_digest:
            if not (stored := Definition.from_control(self._control, self._sealer, digest)):
                return None
            self._by_digest.put(digest, stored)
        return self._by_digest[digest]

    def _is_known(self, scope: str, tool: Definition) -> bool:
        for matter in ("pin", "seen"):
            message = self._control.get((matter, self._name, tool.name, scope))
            if message and message.data["digest"] == tool.digest:
                return matter == "pin" or message.data["state"] == "poisoned" or self._waits(scope, tool)
        return False

    def _waits(self, scope: str, tool: Definition) -> bool:
        """False once the route's `pinning` has been relaxed so that this definition needs no review."""
        pinned = self._control.get(("pin", self._name, tool.name, scope))
        return self._route.pinning == "review" or (
            self._route.pinning == "first_sight" and pinned is not None
        )

    def _examine(self, tools: list[Definition]) -> None:
        for tool in tools:
            if tool.digest not in self._poisoned:
                try:
                    found = self._inspector.scanner.scan_json(tool.raw, "description")
                    self._poisoned.put(tool.digest, any(finding.cls == "injection" for finding in found))
                except TooManyFindings:
                    self._poisoned.put(tool.digest, True)

    async def _report(self, scope: str, tools: list[Definition]) -> None:
        messages, events = [], []
        for tool in tools:
            if len(tool.raw) > MAX_DEFINITION_BYTES or self._inspector.quote(tool.name) != tool.name:
                continue  # it cannot be stored, so it is never pinned, and stays withheld
            if not self._control.get(("definition", tool.digest)):
                if not self._allowance.take():
                    continue
                messages.append(tool.as_control(self._sealer))
            about = (self._name, tool.name, scope)
            state: State = "changed" if self._control.get(("pin", *about)) else "pinned"
            if self._poisoned.get(tool.digest, True):
                state = "poisoned"
            elif state == "pinned" and self._route.pinning == "review":
                state = "pending"
            if state == "pinned":
                messages.append(Control.first_sight("pin", *about, digest=tool.digest))
            elif state == "changed" and self._route.pinning == "alert":
                messages.append(Control.decision("pin", *about, digest=tool.digest))
            else:
                messages.append(Control.decision("seen", *about, digest=tool.digest, state=state))
            events.append(self._record(self._name, tool, state, _REASONS[state]))
        await asyncio.shield(asyncio.gather(self._control.publish(*messages), *events))

    async def _record(self, route: str, tool: Definition, state: str, reason: str) -> None:
        fields = {"route": route, "target": self._inspector.quote(tool.name), "reason": reason}
        await self._recorder.event(
            "definition", {**fields, "rule": f"definition.{state}", "detail": {"digest": tool.digest}}
        )
