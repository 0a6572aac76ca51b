"""The catalogue of Prometheus metrics. A label's values come from the configuration or from a fixed list.

Each process counts in plain numbers and writes them to a file about once a second. Any process can then
render the sum over all that share the data directory. prometheus_client's multiprocess mode is dearer for
each call, and tells processes apart by ids that containers reuse.
"""

import asyncio
import os
from bisect import bisect_left
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, ClassVar, Final

import orjson

from infra.files import try_lock
from schemas.config import Config

VERSION: Final = 1
PUBLISH_SECONDS: Final = 1
CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"

Labels = tuple[str, ...]
CATALOGUE: Final[list["Metric"]] = []


class Metric:
    kind: ClassVar[str]

    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name, self.meaning, self.labels = f"customs_{name}", meaning, labels
        self.values: dict[Labels, Any] = {}
        CATALOGUE.append(self)

    def merge(self, ours: Any, theirs: Any) -> Any:
        return ours + theirs


class Counter(Metric):
    kind = "counter"

    def add(self, labels: Labels, amount: float = 1) -> None:
        self.values[labels] = self.values.get(labels, 0) + amount


class Gauge(Metric):
    kind = "gauge"

    def set(self, labels: Labels, value: float) -> None:
        self.values[labels] = value


class Highest(Gauge):
    """A gauge whose processes are merged by their highest value, not their sum."""

    def merge(self, ours: Any, theirs: Any) -> Any:
        return max(ours, theirs)


class Histogram(Metric):
    kind = "histogram"
    BOUNDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

    def observe(self, labels: Labels, seconds: float) -> None:
        if (cells := self.values.get(labels)) is None:
            cells = self.values[labels] = [0] * (len(self.BOUNDS) + 2)  # each bucket, infinity, the sum
        cells[bisect_left(self.BOUNDS, seconds)] += 1
        cells[-1] += seconds

    def merge(self, ours: Any, theirs: Any) -> Any:
        return [a + b for a, b in zip(ours, theirs, strict=True)]


CALLS = Counter("calls_total", "Calls that have ended.", "route", "decision", "outcome")
CALL_SECONDS = Histogram("call_seconds", "From a call's arrival to its end.", "route")
FINDINGS = Counter("findings_total", "Inline findings.", "route", "direction", "class")
OPEN_CALLS = Gauge("open_calls", "Calls and streams in progress.")
BUFFERED_BYTES = Gauge("buffered_bytes", "Messages in flight that count towards limits.buffer_bytes.")
POLICY_RELOADS = Counter("policy_reloads_total", "Attempts to reload the configuration.", "result")

KAFKA_AWAY = Highest("kafka_away", "1 while a process writes to its spool instead of Kafka.")
SPOOLED = Gauge("spooled_events", "Events in the spools of running processes, waiting for Kafka.")

STAGE_ENTRIES = Counter("stage_entries_total", "Entries that a stage has finished with.", "stage")
STAGE_FAILURES = Counter("stage_failures_total", "Attempts that failed, and will be made again.", "stage")
STAGE_LAG = Highest("stage_lag", "Entries that wait for a stage.", "stage")
STAGE_PROGRESS = Highest("stage_progress_time_seconds", "When a stage last advanced or had no lag.", "stage")
ALERTS = Counter("alerts_total", "Alerts published, counting each update of a group.", "kind")

_name = f"{os.getpid()}-{os.urandom(4).hex()}"


def _snapshot() -> bytes:
    return orjson.dumps({"v": VERSION, **{metric.name: list(metric.values.items()) for metric in CATALOGUE}})


@asynccontextmanager
async def publishing(config: Config) -> AsyncIterator[None]:
    """Share this process's numbers with `render` in other processes. A full disk only makes them stale."""
    path = config.data_dir / "metrics" / f"{_name}.json"
    alive = None

    def write(snapshot: bytes) -> None:
        nonlocal alive
        with suppress(OSError):
            if alive := alive or try_lock(path.with_suffix(".lock")):
                path.with_suffix(".draft").write_bytes(snapshot)
                path.with_suffix(".draft").replace(path)

    async def publish() -> None:
        written = b""
        while True:
            if (snapshot := _snapshot()) != written:
                await asyncio.to_thread(write, written := snapshot)
            await asyncio.sleep(PUBLISH_SECONDS)

    task = asyncio.create_task(publish())
    try:
        yield
    finally:
        task.cancel()
        if alive:
            alive.close()
        _other_snapshots(config)


def _other_snapshots(config: Config) -> list[bytes]:
    """Those of live processes. Files that no process holds are removed."""
    snapshots = []
    for path in (config.data_dir / "metrics").glob("*.json"):
        with suppress(OSError):
            if departed := try_lock(path.with_suffix(".lock")):
                with departed:
                    for suffix in (".json", ".draft", ".lock"):
                        path.with_suffix(suffix).unlink(missing_ok=True)
            elif path.stem != _name:
                snapshots.append(path.read_bytes())
    return snapshots


def render(config: Config) -> bytes:
    """This process's numbers as they are now, merged with the others' latest, as `CONTENT_TYPE`."""
    from prometheus_client import core, generate_latest

    snapshots = [orjson.loads(snapshot) for snapshot in (_snapshot(), *_other_snapshots(config))]

    def family_of(metric: Metric) -> Any:
        merged: dict[Labels, Any] = {}
        for snapshot in snapshots:
            for labels, value in snapshot.get(metric.name, ()) if snapshot["v"] == VERSION else ():
                key = tuple(labels)
                merged[key] = metric.merge(merged[key], value) if key in merged else value
        family = getattr(core, f"{metric.kind.title()}MetricFamily")(
            metric.name, metric.meaning, labels=metric.labels
        )
        for key, value in sorted(merged.items()):
            if isinstance(metric, Histogram):
                bounds = [*(str(float(bound)) for bound in metric.BOUNDS), "+Inf"]
                family.add_metric(key, list(zip(bounds, accumulate(value[:-1]), strict=True)), value[-1])
            else:
                family.add_metric(key, value)
        return family

    return generate_latest(SimpleNamespace(collect=lambda: map(family_of, CATALOGUE)))
