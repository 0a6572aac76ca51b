"""Writes events to the log. Each method starts its write at once, and returns what to wait for."""

import asyncio
from collections.abc import Awaitable, Iterator
from typing import Any

from gateway.inspection.inspector import Inspection
from schemas import events
from schemas.config import Config
from schemas.events import Body, EventKind, Findings, Record
from schemas.log import Log, Topic

FINGERPRINTS_PER_EVENT = 2048

_REPEATED = ("v", "call", "time", "person", "issuer", "agent", "route", "server", "method", "target")


class Recorder:
    def __init__(self, config: Config, log: Log) -> None:
        self._log, self._limit = log, config.limits.event_bytes

    def event(
        self, kind: EventKind, fields: dict[str, Any], inspection: Inspection | None = None
    ) -> Awaitable[Any]:
        """Writes an event that is not part of a call."""
        return self.write(events.new_record(kind, fields), inspection)[0]

    def write(
        self, record: Record, inspection: Inspection | None, entitlements: dict[str, list[str]] | None = None
    ) -> tuple[Awaitable[Any], int]:
        """Writes an event, and says how many numbers it took: its fingerprints may overflow into more."""
        if inspection is None:
            return self._append(record), 1
        record["classes"] = inspection.classes
        if inspection.whole_bytes:
            record["size"], record["cut"] = inspection.whole_bytes, True
        body: Body = {"findings": inspection.findings}
        if entitlements:
            body["entitlements"] = entitlements
        if sum([len(found["fingerprints"]) for found in inspection.findings]) <= FINGERPRINTS_PER_EVENT:
            return self._append(record, body, inspection.stored), 1
        body["findings"] = [{**found, "fingerprints": []} for found in inspection.findings]
        overflow: Any = {name: record.get(name, "") for name in _REPEATED}
        overflow |= {"kind": "findings", "step": "results" if record["kind"] != "call" else "arguments"}
        writes = [self._append(record, body, inspection.stored)]
        for n, share in enumerate(_shares(inspection.findings), record["n"] + 1):
            writes.append(self._append({**overflow, "n": n}, {"findings": [share]}))  # type: ignore[typeddict-item]
        return asyncio.gather(*writes), len(writes)

    def policy(self, version: str, text: bytes) -> Awaitable[Any]:
        """Writes a policy's text. A long one continues in further events, so that none of it is cut."""
        first = events.new_record("policy", {"policy_version": version})
        whole, step = text.decode(), self._limit // 8
        parts = [whole[start : start + step].encode() for start in range(0, len(whole), step)]
        writes = [
            self._append({**first, "n": n, "count": len(parts)}, {}, part) for n, part in enumerate(parts)
        ]
        return asyncio.gather(*writes)

    def _append(self, record: Record, body: Body | None = None, payload: bytes = b"") -> Awaitable[None]:
        event = events.encode(record, body, payload, self._limit)
        return self._log.append(Topic.EVENTS, record.get("person") or record["call"], event)


def _shares(findings: list[Findings]) -> Iterator[Findings]:
    for found in findings:
        prints = found["fingerprints"]
        for start in range(0, len(prints), FINGERPRINTS_PER_EVENT):
            yield {**found, "count": 0, "fingerprints": prints[start : start + FINGERPRINTS_PER_EVENT]}
