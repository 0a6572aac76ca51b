"""What each person's agents have read and been given, within bounds."""

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from cachetools import FIFOCache

from processors.stages.base import Context
from schemas.events import Findings, Record

MAX_AGENTS: Final = 100_000  # pairs of a person and an agent, for each of the two labels
MAX_FINGERPRINTS: Final = 300_000
# So that one bulk result cannot push everyone else's values out.
MAX_FINGERPRINTS_PER_RULE: Final = 2_000
_NOT_DATA: Final = ("injection", "mask")


class Sighting(NamedTuple):
    call: str
    time: int
    route: str
    target: str

    @classmethod
    def of(cls, record: Record) -> "Sighting":
        return cls(record["call"], record["time"], record.get("route", ""), record.get("target", ""))

    @property
    def name(self) -> str:
        return f"{self.route}/{self.target}"


class Memory:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._reads: FIFOCache[tuple[str, ...], Sighting] = FIFOCache(2 * MAX_AGENTS)
        self._values: FIFOCache[int, Sighting] = FIFOCache(MAX_FINGERPRINTS)

    def _recalled(self, sighting: Sighting | None, record: Record) -> Sighting | None:
        span = self._context.config.alerts.memory_seconds * 1e6
        recent = sighting and sighting.call != record["call"] and record["time"] - sighting.time <= span
        return sighting if recent else None

    def trifecta(self, record: Record) -> tuple[Sighting, Sighting] | None:
        """Note a call. If it is outbound, the untrusted and the private reading that came before it."""
        untrusted = self._recalled(self._reads.get(_reader(record, "untrusted")), record)
        private = self._recalled(self._reads.get(_reader(record, "private")), record)
        self.read(record)
        return (untrusted, private) if untrusted and private and "outbound" in record["labels"] else None

    def read(self, record: Record) -> None:
        if record["kind"] == "call" and record.get("decision") != "block":
            for label in {"untrusted", "private"}.intersection(record.get("labels", ())):
                _keep_latest(self._reads, _reader(record, label), Sighting.of(record))

    def returned(self, record: Record, findings: Sequence[Findings]) -> None:
        sighting = Sighting.of(record)
        for _, key in _keys(record, findings):
            _keep_latest(self._values, key, sighting)

    def flows(self, record: Record, findings: Sequence[Findings]) -> dict[Sighting, set[str]]:
        """The calls to other servers that returned a value in these arguments, and the values' classes."""
        origins: dict[Sighting, set[str]] = {}
        for cls, key in _keys(record, findings):
            origin = self._recalled(self._values.get(key), record)
            if origin and origin.route != record.get("route"):
                origins.setdefault(origin, set()).add(cls)
        return origins


def _keep_latest(sightings: FIFOCache[Any, Sighting], key: object, sighting: Sighting) -> None:
    """What is recalled from the store may arrive after what followed it."""
    if sighting.time >= sightings.get(key, sighting).time:
        sightings[key] = sighting


def _reader(record: Record, label: str) -> tuple[str, ...]:
    return record.get("issuer", ""), record.get("person", ""), record.get("agent", ""), label


def _keys(record: Record, findings: Sequence[Findings]) -> Iterator[tuple[str, int]]:
    issuer, person = record.get("issuer"), record.get("person")
    for found in findings:
        if found["cls"] not in _NOT_DATA:
            for fingerprint in found["fingerprints"][:MAX_FINGERPRINTS_PER_RULE]:
                yield found["cls"], hash((issuer, person, fingerprint))
