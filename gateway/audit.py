"""The sixth decision: writing events. Each method starts its write at once, and returns what to wait for."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterator
from typing import Any

from gateway.inspection import Inspection
from gateway.rates import Bucket
from schemas import events
from schemas.config import Config
from schemas.errors import Unrecordable
from schemas.events import Body, EventKind, Findings, Record
from schemas.log import Log, Topic

# Refusals with no verified token that each get a row, for a whole replica.
ANONYMOUS_BURST, ANONYMOUS_PER_SECOND = 100, 1
FINGERPRINTS_PER_EVENT = 2048

_REPEATED = ("v", "call", "time", "person", "issuer", "agent", "route", "server", "method", "target")


class Recorder:
    def __init__(self, config: Config, log: Log) -> None:
        self._log = log
        self._limit = config.limits.event_bytes
        self._anonymous = Bucket(ANONYMOUS_BURST / config.workers, ANONYMOUS_PER_SECOND / config.workers)
        self._counted: Counter[tuple[str, str]] = Counter()

    def append(self, record: Record, body: Body | None = None, payload: bytes = b"") -> Awaitable[None]:
        event = events.encode(record, body, payload, self._limit)
        return self._log.append(Topic.EVENTS, record.get("person") or record["call"], event)

    def event(
        self, kind: EventKind, fields: dict[str, Any], inspection: Inspection | None = None
    ) -> Awaitable[Any]:
        """An event that stands alone."""
        record = events.new_record(kind, fields)
        return self.inspected(record, inspection)[0] if inspection else self.append(record)

    def inspected(
        self, record: Record, inspection: Inspection, entitlements: dict[str, list[str]] | None = None
    ) -> tuple[Awaitable[Any], int]:
        """An event with a payload, and how many numbers it took: findings may overflow into more."""
        record["classes"] = inspection.classes
        body: Body = {"findings": inspection.findings}
        if entitlements:
            body["entitlements"] = entitlements
        if sum([len(found["fingerprints"]) for found in inspection.findings]) <= FINGERPRINTS_PER_EVENT:
            return self.append(record, body, inspection.stored), 1
        body["findings"] = [{**found, "fingerprints": []} for found in inspection.findings]
        overflow: Any = {name: record.get(name, "") for name in _REPEATED}
        overflow |= {"kind": "findings", "step": "results" if record["kind"] != "call" else "arguments"}
        writes = [self.append(record, body, inspection.stored)]
        for n, share in enumerate(_shares(inspection.findings), record["n"] + 1):
            writes.append(self.append({**overflow, "n": n}, {"findings": [share]}))  # type: ignore[typeddict-item]
        return asyncio.gather(*writes), len(writes)

    def policy(self, version: str, text: bytes) -> Awaitable[Any]:
        """A long text continues in further events of the same id, so that none of it is cut."""
        first = events.new_record("policy", {"policy_version": version})
        whole, step = text.decode(), self._limit // 8
        parts = [whole[start : start + step].encode() for start in range(0, len(whole), step)]
        writes = [
            self.append({**first, "n": n, "count": len(parts)}, {}, part) for n, part in enumerate(parts)
        ]
        return asyncio.gather(*writes)

    def admits_anonymous(self, route: str, rule: str) -> bool:
        """Whether this refusal may have a row of its own. If not, it has been counted."""
        if self._anonymous.take():
            return True
        self._counted[route, rule] += 1
        return False

    async def flush_counts(self) -> None:
        for (route, rule), count in list(self._counted.items()):
            try:
                await self.event(
                    "refusals", {"route": route, "rule": rule, "decision": "block", "count": count}
                )
            except Unrecordable:
                return
            self._counted -= Counter({(route, rule): count})


def _shares(findings: list[Findings]) -> Iterator[Findings]:
    for found in findings:
        prints = found["fingerprints"]
        for start in range(0, len(prints), FINGERPRINTS_PER_EVENT):
            yield {**found, "count": 0, "fingerprints": prints[start : start + FINGERPRINTS_PER_EVENT]}
