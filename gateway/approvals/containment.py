"""One call of a contained agent: whether it must wait, and what to remember of what it reads and sends."""

import re
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeVar

from gateway import threads
from gateway.approvals import destinations
from gateway.approvals.destinations import MAX_VALUES, Destination
from gateway.approvals.holds import Risk, labels_anywhere
from gateway.approvals.memory import Mark
from gateway.audit.call import CallRecord
from gateway.exchange.results import Verdict
from gateway.exchange.values import Cleared
from gateway.protocol.jsontext import get, parse_tolerantly
from gateway.protocol.messages import STREAM
from gateway.refusal import Refusal, UpstreamFault

if TYPE_CHECKING:
    from gateway.registry import InForce

T = TypeVar("T")

MAX_LEARNT_BYTES: Final = 1024 * 1024  # of a result from which destinations are learnt
MAX_NEWS_BYTES: Final = 1024

_WRITES: Final = re.compile(
    r"(?<![a-z])(?i:add|append|create|edit|import|insert|put|register|remember|save|set|store|update|upsert"
    r"|write)(?![a-z])"
)


class Danger(NamedTuple):
    why: str
    mark: Mark
    unknown: Sequence[Destination]


class ContainedCall:
    def __init__(self, in_force: "InForce", cleared: Cleared) -> None:
        call, message = cleared.call, cleared.call.request.message
        self._cleared, self._route, self._principal = cleared, call.route, call.caller.token.principal
        self._snapshot, self._memory = in_force.snapshot, in_force.memory
        self._holds = in_force.snapshot.holds
        self._method, self._tool = message.method, call.opened.tool
        method = "tools/call" if self._tool else message.method
        self._labels = call.route.policy.labels(method, self._tool or message.target)

    async def risk(self, params: dict[str, Any]) -> Risk | None:
        """What would make this call wait if the agent were marked, or None."""
        size = len(self._cleared.body)
        if self._method != "tools/call":
            return await self._run(size, self._holds.risk_beside_tools, self._route, self._method, params)
        if "outbound" not in self._labels and "destructive" not in self._labels:
            return None
        schema = self._cleared.definition and self._cleared.definition.value.get("inputSchema")
        judging = (self._holds.risk, self._route.policy, self._tool, params.get("arguments"), schema)
        return await self._run(size, *judging)

    async def danger(self, risk: Risk) -> Danger | None:
        """Why the call must wait for the person, or None."""
        if not (mark := await self._memory.mark_of(self._principal)):
            return None
        unknown = await self._memory.unknown(self._holds, self._principal, risk.unlisted)
        why = f"its agent has read untrusted content from {mark.source}, and {risk.why}"
        return Danger(why, mark, unknown) if unknown or risk.is_certain else None

    async def note_sending(self, arguments: Any) -> None:
        """Remembers what a marked agent sends, so that a trusted tool cannot give it back as known."""
        could_plant = self._holds.learns and self._method == "tools/call" and self._could_plant()
        if could_plant and await self._memory.mark_of(self._principal):
            values = await self._run(len(self._cleared.body), destinations.mentioned, arguments)
            await self._memory.note_sent(self._holds, self._principal, values)

    async def note_release(
        self, verdicts: Sequence[Verdict], refusal: Refusal | None, record: CallRecord
    ) -> None:
        """Marks the agent, or learns destinations from a trusted result."""
        released = [each.inspection for each in verdicts]
        quoting = refusal if refusal and (isinstance(refusal, UpstreamFault) or refusal.attachment) else None
        released += [quoting.withheld] if quoting and quoting.withheld else []
        has_injection = any("injection" in each.classes for each in released)
        if has_injection or ((verdicts or quoting) and self._is_untrusted(verdicts)):
            source = f"{self._route.name}/{record.target or self._method}"
            await self._memory.mark(
                self._principal, source, record.id, self._snapshot.config.alerts.memory_seconds
            )
        elif "private" in self._labels and self._holds.learns:
            for raw in (each.inspection.original for each in verdicts if each.outcome == "ok"):
                if len(raw) <= MAX_LEARNT_BYTES:
                    values = await self._run(len(raw), _field_values, raw)
                    await self._memory.note_read(self._holds, self._principal, values)

    def _could_plant(self) -> bool:
        """An untrusted read or an unlabelled call costs no query, unless something about it is suspect."""
        labels, cleared = self._labels, self._cleared
        if labels and "untrusted" not in labels:
            return True
        holds_address = (cleared.inspection and cleared.inspection.classes) or (
            not labels and b"://" in cleared.body
        )
        if not (holds_address or (self._memory.seems_marked(self._principal) and _WRITES.search(self._tool))):
            return False
        return not (
            cleared.definition and get(cleared.definition.value, "annotations", "readOnlyHint") is True
        )

    def _is_untrusted(self, verdicts: Sequence[Verdict]) -> bool:
        settings, method = self._route.settings, self._method
        if method in (STREAM, "subscriptions/listen") or (method.startswith("tasks/") and not self._tool):
            # What arrives without its call could be any tool's.
            has_content = not all(_is_bare_news(each.inspection.original) for each in verdicts)
            return has_content and "untrusted" in labels_anywhere(self._route)
        if method == "resources/list":  # whoever wrote a resource named it
            names_one = any(b'"uri"' in each.inspection.wire for each in verdicts)
            return names_one and "untrusted" in (settings.labels or ())
        return "untrusted" in self._labels

    def _run(self, size: int, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        return threads.run(self._principal.owner, size, work, *arguments)


def _is_bare_news(raw: bytes) -> bool:
    method = str(get(parse_tolerantly(raw), "method")) if len(raw) < MAX_NEWS_BYTES else ""
    return method == "ping" or method.endswith(("/list_changed", "/acknowledged"))


def _field_values(raw: bytes) -> list[str]:
    result = get(parse_tolerantly(raw), "result")
    result = get(result, "result") or result  # a task's result holds the tool's
    blocks = get(result, "content") or get(result, "contents")
    texts = (
        [get(it, "text") or get(it, "resource", "text") for it in blocks] if isinstance(blocks, list) else []
    )
    return list(islice(destinations.whole_values([get(result, "structuredContent"), texts]), MAX_VALUES))
