"""Which definition of each tool agents get: the pinned one, until a person approves another."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Literal

from cachetools import LRUCache

from detectors import TooManyFindings
from gateway import threads
from gateway.audit.recorder import Recorder
from gateway.catalogue.definitions import Definition, DefinitionCache, KnownTool
from gateway.catalogue.imitation import Imitations
from gateway.catalogue.lists import ToolList
from gateway.policy.rates import Bucket
from gateway.policy.snapshot import ServedRoute
from gateway.refusal import Refusal
from infra.control import ControlState
from schemas.clock import Clock
from schemas.control import Control

MAX_DEFINITION_BYTES = 512 * 1024
MAX_EARLIER_DIGESTS = 16
MAX_LISTS = 2000  # of one route, whose server knows the person
# What a server that keeps inventing definitions can add to the control topic, in each worker.
NEW_BYTES_A_DAY = 48 * 1024 * 1024  # for tools that have no pin
CHANGED_BYTES_A_DAY = 8 * 1024 * 1024  # for changes, and for tools that wait already
_DAY = 24 * 3600
_MESSAGE_BYTES = 400  # what storing a definition costs beside its text

PinState = Literal["pinned", "changed", "pending", "poisoned"]

_REASONS: dict[PinState, str] = {
    "pinned": "pinned on first sight",
    "changed": "its definition has changed; see `customs tools diff`",
    "pending": "it waits for `customs tools approve`",
    "poisoned": "its definition holds instructions aimed at the model; see `customs tools diff`",
}


class Sightings:
    """What one route's server has listed. It outlasts every reload that leaves the server the same."""

    def __init__(self, clock: Clock) -> None:
        self.new_bytes = Bucket(NEW_BYTES_A_DAY, NEW_BYTES_A_DAY / _DAY, clock)
        self.changed_bytes = Bucket(CHANGED_BYTES_A_DAY, CHANGED_BYTES_A_DAY / _DAY, clock)
        self.reporting = asyncio.Lock()  # so that two lists at once do not both report a new tool
        self._lists: LRUCache[str, ToolList] = LRUCache(MAX_LISTS)
        self._clock = clock

    def list_for(self, scope: str) -> ToolList:
        try:
            return self._lists[scope]
        except KeyError:
            return self._lists.setdefault(scope, ToolList(self._clock))


class Catalogue:
    """One route's tools. A `scope` is the person if the server knows who is asking, and otherwise empty."""

    def __init__(
        self,
        route: ServedRoute,
        sightings: Sightings,
        control: ControlState,
        recorder: Recorder,
        definitions: DefinitionCache,
        imitations: Imitations,
    ) -> None:
        self.list_for = sightings.list_for
        self._route, self._sightings, self._control = route, sightings, control
        self._recorder, self._definitions, self._imitations = recorder, definitions, imitations

    def find(self, scope: str, name: str, listed: ToolList) -> KnownTool:
        """What is known of a tool. Raises if it is withheld from agents."""
        headers = listed.headers.get(name)
        return KnownTool(self._served(scope, name, headers is not None), headers, listed.fault)

    async def learn(self, scope: str, texts: list[bytes]) -> dict[bytes, Definition]:
        """Takes note of a list on its way to an agent, and gives what the agent gets for each entry."""
        tools, served = await self.observe(scope, texts), {}
        self.list_for(scope).learn(tools)
        for name, live in tools.items():
            quarantine = self._control.get(("quarantine", self._route.name, name))
            with suppress(Refusal):
                if not (quarantine and quarantine.data["active"]):
                    served[live.raw] = self._served(scope, name, listed=True) or live
        return served

    async def observe(self, scope: str, texts: list[bytes]) -> dict[str, Definition]:
        """Pins or reports whatever is new in a server's list, durably, and gives its tools by name."""
        tools: dict[str, Definition] = {}
        for tool in await self._definitions.parsed(self._route.name, texts):
            tools.setdefault(tool.name, tool)
        if unknown := [tool for tool in tools.values() if not self._is_settled(scope, tool)]:
            await asyncio.shield(self._report(scope, unknown))
        for tool in tools.values():
            await self._withdraw_offer(scope, tool)
        for route, tool, reason, pair in self._imitations.among(self._route.name, tools.values()):
            if not self._control.get(("imitation", *pair)):  # else a replica, or an earlier run, reported it
                await self._record(route, tool, "imitation", self._route.inspector.excerpt(reason))
                if self._sightings.changed_bytes.take(_MESSAGE_BYTES):
                    await self._control.publish(Control.first_sight("imitation", *pair))
        return tools

    async def _withdraw_offer(self, scope: str, tool: Definition) -> None:
        """If the server lists the pinned definition again, what it offered meanwhile no longer waits."""
        about = (self._route.name, tool.name, scope)
        seen = self._control.get(("seen", *about))
        if not seen or seen.data["digest"] == tool.digest or seen.data["state"] == "withdrawn":
            return
        pin = self._control.get(("pin", *about))
        if pin and pin.data["digest"] == tool.digest and self._sightings.changed_bytes.take(_MESSAGE_BYTES):
            await self._record(self._route.name, tool, "withdrawn", "the pinned definition is listed again")
            withdrawn = seen.data | {"state": "withdrawn"}
            await self._control.publish(Control.decision("seen", *about, **withdrawn))

    def _served(self, scope: str, name: str, listed: bool) -> Definition | None:
        pin = self._control.get(("pin", self._route.name, name, scope))
        if pin and (pinned := self._definitions.stored(pin.data["digest"], self._route.sealer)):
            return pinned
        seen = self._control.get(("seen", self._route.name, name, scope))
        if seen and seen.data["state"] == "poisoned":
            raise Refusal("tool.poisoned", f"the tool {name} is withheld: {_REASONS['poisoned']}")
        if pin or listed or self._route.settings.pinning == "review":
            raise Refusal("tool.unapproved", f"the tool {name} is withheld: {_REASONS['pending']}")
        return None

    def _is_stored(self, tool: Definition) -> bool:
        """False too for one that was sealed with a key that has since been lost."""
        return self._definitions.stored(tool.digest, self._route.sealer) is not None

    def _is_settled(self, scope: str, tool: Definition) -> bool:
        return self._is_known(scope, tool) and self._is_stored(tool)

    def _is_known(self, scope: str, tool: Definition) -> bool:
        """Whether the definition is pinned, or still waits for a review that the route's `pinning` needs."""
        about, pinning = (self._route.name, tool.name, scope), self._route.settings.pinning
        pin, seen = self._control.get(("pin", *about)), self._control.get(("seen", *about))
        if pin and pin.data["digest"] == tool.digest:
            return True
        if not seen or seen.data["digest"] != tool.digest or seen.data["state"] == "withdrawn":
            return False
        return (
            seen.data["state"] == "poisoned"
            or pinning == "review"
            or (pinning == "first_sight" and bool(pin))
        )

    def _affords(self, scope: str, tool: Definition) -> bool:
        """Whether the route may store one more definition. If not, agents keep what they had."""
        known = any(self._control.get((kind, self._route.name, tool.name, scope)) for kind in ("pin", "seen"))
        allowance = self._sightings.changed_bytes if known else self._sightings.new_bytes
        return allowance.take(len(tool.raw) + _MESSAGE_BYTES)

    def _examine(self, tools: list[Definition]) -> dict[Definition, bool]:
        """Whether each one is poisoned. One that cannot be stored is left out, and so stays withheld."""
        inspector, poisoned = self._route.inspector, {}
        for tool in tools:
            if len(tool.raw) <= MAX_DEFINITION_BYTES and inspector.excerpt(tool.name) == tool.name:
                try:
                    found = inspector.scanner.scan_json(tool.raw, "description")
                    poisoned[tool] = any(finding.cls == "injection" for finding in found)
                except TooManyFindings:
                    poisoned[tool] = True
        return poisoned

    async def _report(self, scope: str, tools: list[Definition]) -> None:
        examined = await threads.run(
            self._route.name, sum(len(tool.raw) for tool in tools), self._examine, tools
        )
        async with self._sightings.reporting:
            messages, events, pinning = [], [], self._route.settings.pinning
            for tool, poisoned in examined.items():
                if not self._is_stored(tool):
                    if not self._affords(scope, tool):
                        continue
                    again = self._control.get(("definition", tool.digest)) is not None
                    messages.append(tool.as_control(self._route.sealer, again=again))
                if self._is_known(scope, tool):
                    continue
                about = (self._route.name, tool.name, scope)
                state: PinState = "pending" if pinning == "review" else "pinned"
                state = "poisoned" if poisoned else "changed" if self._control.get(("pin", *about)) else state
                offered = _offered_before(self._control.get(("seen", *about)))
                if state == "pinned":
                    messages.append(Control.first_sight("pin", *about, digest=tool.digest))
                elif state == "changed" and pinning == "alert":
                    messages.append(Control.decision("pin", *about, digest=tool.digest))
                else:
                    data = {"digest": tool.digest, "state": state, "earlier": offered}
                    messages.append(Control.decision("seen", *about, **data))
                returns = offered.get(tool.digest, 0)
                events.append(self._record(self._route.name, tool, state, _REASONS[state], returns))
            await asyncio.gather(self._control.publish(*messages), *events)

    def _record(
        self, route: str, tool: Definition, state: str, reason: str, returns: int = 0
    ) -> Awaitable[None]:
        fields = {"route": route, "target": self._route.inspector.excerpt(tool.name), "reason": reason}
        detail = {"digest": tool.digest, **({"returns": returns} if returns else {})}
        return self._recorder.event("definition", {**fields, "rule": f"definition.{state}", "detail": detail})


def _offered_before(seen: Control | None) -> dict[str, int]:
    """How often each of a tool's latest definitions has waited for review, by digest."""
    if not seen:
        return {}
    counts = dict(seen.data.get("earlier", {}))
    counts[seen.data["digest"]] = counts.pop(seen.data["digest"], 0) + 1
    return dict(list(counts.items())[-MAX_EARLIER_DIGESTS:])
