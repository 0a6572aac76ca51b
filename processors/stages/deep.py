"""The stage that classifies stored payloads again, with what is too slow for the gateway."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from threading import Thread
from typing import Any, Final

import orjson

from detectors import Finding, MessageKind, fingerprints
from detectors.deep import DeepScanner, wants_models, worth_an_alert
from processors.stages.base import Context, Stage, batches, by_source
from schemas import events
from schemas.config import Config
from schemas.config.detection import Deep
from schemas.events import Findings
from schemas.log import Entry, Outgoing, Topic

BYTES_WHEN_BEHIND: Final = 2048
SCANNED_TOGETHER_BYTES: Final = 128 * 1024
MAX_LISTED: Final = 1000  # fingerprints, and spans, for each rule

_CATALOGUES = ("tools/list", "prompts/list", "resources/templates/list", "server/discover", "initialize")
_COPIED = ("person", "issuer", "agent", "route", "server", "method", "target")

Message = tuple[dict[str, Any], bytes]  # a record and its payload

log = logging.getLogger(__name__)


class _Scanners:
    """The built-in classifier, and the best one that the settings ask for once it has loaded."""

    best: DeepScanner | None

    def __init__(self, settings: Deep) -> None:
        def load() -> None:
            try:
                self.best = DeepScanner(settings)
            except Exception:
                log.exception("The pretrained models did not load, so payloads are classified only in part")

        self.built_in = DeepScanner(settings.model_copy(update={"pretrained": False}))
        self.best = None if wants_models(settings) else self.built_in
        if self.best is None:
            Thread(target=load, name="deep-models", daemon=True).start()


class DeepStage(Stage):
    """Says what it found, what it read only in part, and how far it has read. It never waits for a model."""

    batch_bytes = 2 * 1024 * 1024  # so that its place is saved often, even with a slow model
    may_lag = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._scanners = lru_cache(1)(_Scanners)

    def check(self, config: Config) -> None:
        self._scanners(config.deep)

    def process(self, entries: Sequence[Entry]) -> list[Outgoing]:
        outgoing: list[Outgoing] = []
        key = self.context.keys.ring("fingerprint")[0]
        for source, run in by_source(entries).items():
            carried = False  # a batch of this stage's own events must not give rise to more
            for some in batches(run, SCANNED_TOGETHER_BYTES):
                for behind, messages in groupby(_messages(some), self._lateness()):
                    outgoing += self._classify([each for each in messages if each[1]], key, behind=behind)
                    carried = True
            if carried:
                progress = {"source": source, "first": run[0].offset, "last": run[-1].offset}
                value = events.encode(events.new_record("classified", progress))
                outgoing.append(Outgoing(Topic.EVENTS, source, value))
        return outgoing

    def _lateness(self) -> Callable[[Message], bool]:
        """Whether a message has, by now, waited too long for a full reading."""
        due = self.context.now() - self.context.config.deep.max_lag_seconds * 1_000_000
        return lambda message: message[0]["time"] < due

    def _classify(self, messages: Sequence[Message], key: bytes, *, behind: bool) -> Iterator[Outgoing]:
        settings = self.context.config.deep
        scanners = self._scanners(settings)
        best = scanners.best
        scanner = best if best and not behind else scanners.built_in
        allowed = min(settings.max_bytes, BYTES_WHEN_BEHIND) if behind else settings.max_bytes
        results = scanner.scan_all([(raw[:allowed], _kind_of(record)) for record, raw in messages])
        for (record, raw), found in zip(messages, results, strict=True):
            if found and _kind_of(record) == "description":  # its capitalized words are products and examples
                found = [each for each in found if each.cls == "injection"]
            in_part = allowed < len(raw) or scanner is not best or record.get("cut", False)
            if found or in_part:
                yield _event(record, found, _grouped(raw, found, key), in_part=in_part)


def _event(
    record: dict[str, Any], found: list[Finding], findings: list[Findings], *, in_part: bool
) -> Outgoing:
    fields = {name: record[name] for name in _COPIED if name in record}
    fields |= {"call": record["call"], "n": record["n"], "classes": sorted({each.cls for each in found})}
    missed = {each.cls for each in found if worth_an_alert(each)} - set(record.get("cleared", ()))
    if missed and record.get("decision") != "block":  # what was refused reached no one
        fields["rule"] = "deep.missed"
    if in_part:
        fields["cut"] = True
    value = events.encode(events.new_record("deep", fields), {"findings": findings} if found else None)
    return Outgoing(Topic.EVENTS, record.get("person", ""), value)


def _messages(entries: Sequence[Entry]) -> Iterator[Message]:
    """Of each event that carries a call's message."""
    for entry in entries:
        try:
            event = orjson.loads(entry.value)
            if event["record"]["kind"] in events.MESSAGES:
                yield event["record"], (event["body"] or {}).get("payload", "").encode()
        except events.MALFORMED:
            continue  # the ledger reports an unreadable event


def _grouped(raw: bytes, found: Sequence[Finding], key: bytes) -> list[Findings]:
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
            "fingerprints": sorted({*fingerprints(key, {f.value for f in group})})[:MAX_LISTED],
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
