"""The stage that classifies stored payloads again, with what is too slow for the gateway."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any, Final

import orjson

from detectors import Finding, MessageKind, fingerprints
from detectors.deep import DeepScanner, wants_models
from infra.keys import Keys
from schemas import events
from schemas.config import Config
from schemas.events import Findings, Record
from schemas.log import Entry, Outgoing, Topic

BYTES_WHEN_BEHIND: Final = 2048
MAX_LISTED: Final = 1000  # fingerprints, and spans, for each rule

_CARRIERS = ("call", "message", "close")
_CATALOGUES = ("tools/list", "prompts/list", "resources/templates/list", "server/discover", "initialize")
_COPIED = ("person", "issuer", "agent", "route", "server", "method", "target")

log = logging.getLogger(__name__)


class DeepStage:
    """Says what it found, what it read only in part, and how far it has read. It never waits for a model."""

    def __init__(self, config: Config, keys: Keys) -> None:
        self._settings = config.deep
        self._key = keys.ring("fingerprint")[0]
        self._built_in = DeepScanner(config.deep.model_copy(update={"pretrained": False}))
        self._best: Future[DeepScanner] = Future()
        if wants_models(config.deep):
            Thread(target=self._load_models, name="deep-models", daemon=True).start()
        else:
            self._best.set_result(self._built_in)

    def _load_models(self) -> None:
        try:
            self._best.set_result(DeepScanner(self._settings))
        except Exception:
            log.exception("The pretrained models did not load, so payloads are classified only in part")

    def process(self, entries: Sequence[Entry]) -> list[Outgoing]:
        outgoing: list[Outgoing] = []
        read: dict[str, tuple[int, int]] = {}
        calls_in: set[str] = set()
        for entry in entries:
            read[entry.source] = (read.get(entry.source, (entry.offset,))[0], entry.offset)
            try:
                event = orjson.loads(entry.value)
                record = event["record"]
                if record["kind"] not in _CARRIERS:
                    continue
                calls_in.add(entry.source)
                if (payload := (event["body"] or {}).get("payload")) and (
                    result := self._classify(record, payload)
                ):
                    outgoing.append(result)
            except (ValueError, LookupError, TypeError, AttributeError):
                continue  # the chain reports an unreadable event
        # A batch of this stage's own events must not give rise to more.
        for source in sorted(calls_in):
            progress = {"source": source, "first": read[source][0], "last": read[source][1]}
            outgoing.append(
                Outgoing(Topic.EVENTS, source, events.encode(events.new_record("classified", progress)))
            )
        return outgoing

    def tick(self) -> list[Outgoing]:
        return []

    def _classify(self, record: dict[str, Any], payload: str) -> Outgoing | None:
        raw = payload.encode()
        behind = events.now() - record["time"] > self._settings.max_lag_seconds * 1_000_000
        best = self._best.result() if self._best.done() else None
        scanner = best if best and not behind else self._built_in
        allowed = min(self._settings.max_bytes, BYTES_WHEN_BEHIND if behind else len(raw))
        kind = _kind_of(record)
        found = scanner.scan_json(raw[:allowed], kind)
        if kind == "description":  # a catalogue's capitalized words are products and examples
            found = [each for each in found if each.cls == "injection"]
        in_part = allowed < len(raw) or scanner is not best or record.get("cut", False)
        if not found and not in_part:
            return None
        fields = {name: record[name] for name in _COPIED if name in record}
        fields |= {"call": record["call"], "n": record["n"], "classes": sorted({each.cls for each in found})}
        # What was refused reached no one.
        if record.get("decision") != "block" and not set(fields["classes"]) <= set(record.get("cleared", ())):
            fields["rule"] = "deep.missed"
        if in_part:
            fields["cut"] = True
        deep: Record = events.new_record("deep", fields)
        value = events.encode(deep, {"findings": self._grouped(raw, found)} if found else None)
        return Outgoing(Topic.EVENTS, record.get("person", ""), value)

    def _grouped(self, raw: bytes, found: Sequence[Finding]) -> list[Findings]:
        points, previous = {0: 0}, 0
        for offset in sorted({offset for each in found for offset in (each.start, each.end)}):
            points[offset] = points[previous] + len(raw[previous:offset].decode())
            previous = offset
        by_rule: dict[str, list[Finding]] = {}
        for finding in found:
            by_rule.setdefault(finding.rule, []).append(finding)
        return [
            {
                "cls": group[0].cls,
                "rule": rule,
                "action": "pass",
                "count": len(group),
                "fingerprints": sorted({*fingerprints(self._key, {f.value for f in group})})[:MAX_LISTED],
                "spans": _at_most(MAX_LISTED, [(points[each.start], points[each.end]) for each in group]),
            }
            for rule, group in by_rule.items()
        ]


def _at_most(limit: int, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The last span that fits covers all those that do not, so that none is left unmasked."""
    return spans if len(spans) <= limit else [*spans[: limit - 1], (spans[limit - 1][0], spans[-1][1])]


def _kind_of(record: dict[str, Any]) -> MessageKind:
    if record["kind"] == "call":
        return "arguments"
    return "description" if record.get("method") in _CATALOGUES else "result"
