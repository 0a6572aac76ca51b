"""The overview. Each figure is one named view's answer, and links to the calls that it counts."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from aiohttp import web

from console.services.masking import without_names
from console.web.backend import BACKEND, Backend
from console.web.filters import given_time
from console.web.render import FORM_PAGE, Problem, link, page
from infra import metrics
from infra.store import Row
from schemas.config import Config

TOP: Final = 8
MAX_BARS: Final = 100
# A stage with no backlog reports every second, and the ledger signs even a silent chain once a minute.
STALLED_SECONDS: Final = 30
UNSIGNED_SECONDS: Final = 180

RANGES: Final = {"1m": 60, "5m": 300, "1h": 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
LIVE_RANGES: Final = ("1m", "5m")  # these refresh themselves
DECISIONS: Final = {"pass": "passed", "modify": "modified", "redact": "redacted", "block": "blocked"}
PERCENTILES: Final = ("p50", "p95", "p99")

_STEPS: Final = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
_DAY: Final = 86400
_TICK: Final = timedelta(microseconds=1)
# What a DateTime holds.
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
_WINDOW: Final = "since = {since:String}, until = {until:String}"

routes = web.RouteTableDef()


@dataclass(frozen=True)
class Window:
    since: datetime
    until: datetime

    @property
    def step(self) -> int:
        least = (self.until - self.since).total_seconds() / MAX_BARS
        return next((step for step in _STEPS if step >= least), int(least // _DAY + 1) * _DAY)

    @property
    def bounds(self) -> dict[str, datetime]:
        return {"since": self.since, "until": self.until}

    def buckets(self) -> dict[datetime, "Window"]:
        """The window's steps, by their start. The first and the last are cut to the window."""
        step, first = self.step, int(self.since.timestamp())
        seconds = range(first - first % step, int(self.until.timestamp()) + 1, step)
        starts = (datetime.fromtimestamp(second, UTC) for second in seconds)
        return {
            start: Window(max(start, self.since), min(start + timedelta(seconds=step) - _TICK, self.until))
            for start in starts
        }


@routes.get("/")
async def overview(request: web.Request) -> web.Response:
    backend = request.app[BACKEND]
    asked = {name: request.query.get(name, "").strip() for name in ("since", "until")}
    request[FORM_PAGE] = ("overview", {"asked": asked, "ranges": RANGES})
    asked["since"] = asked["since"] or await _usual_range(backend)
    since, until = (given_time(asked, name) or datetime.now(UTC) for name in asked)
    if not _EARLIEST <= since <= until <= _LATEST:
        raise Problem(
            400, "That time range is empty", "“since” must come before “until”, within 1970 to 2099."
        )
    window = Window(since, until)
    values = {name: f"{moment:%Y-%m-%d %H:%M:%S.%f}" for name, moment in window.bounds.items()}
    stepped, top = f"{_WINDOW}, step = {window.step}", f"ORDER BY calls DESC, 1, 2 LIMIT {TOP + 1}"
    questions = {
        "volume": f"SELECT * FROM calls_over_time({stepped})",
        "latency": f"SELECT * FROM latency_over_time({stepped})",
        "classes": f"SELECT * FROM classes_by_server({_WINDOW}) ORDER BY route, direction",
        "agents": f"SELECT * FROM calls_by_agent({_WINDOW}) {top}",
        "tools": f"SELECT * FROM calls_by_tool({_WINDOW}) {top}",
        "rules": f"SELECT * FROM blocks_by_rule({_WINDOW}) {top}",
        "chains": "SELECT chain, source, last, signed_at, closed FROM chains ORDER BY closed, signed_at DESC",
        "alerts": "SELECT severity, count() AS size FROM triaged_alerts WHERE state = 'open' GROUP BY ALL",
    }
    answers = await asyncio.gather(*(backend.store.query(sql, **values) for sql in questions.values()))
    found = dict(zip(questions, answers, strict=True))
    columns = ("calls", *DECISIONS.values())
    found["tools"] = list(map(without_names, found["tools"]))
    lag, progress = await asyncio.to_thread(_stages, backend.config)
    return page(
        request,
        "overview",
        asked=asked,
        ranges=RANGES,
        live=asked["since"] in LIVE_RANGES and not asked["until"],
        bounds=window.bounds,
        decisions=DECISIONS,
        totals={column: sum(row[column] for row in found["volume"]) for column in columns},
        volume=_chart(window, found["volume"], DECISIONS, "bar"),
        latency=_chart(window, found["latency"], {name: f"{name}_ms" for name in PERCENTILES}, "line"),
        classes=_matrix(found["classes"]),
        alerts={row["severity"]: row["size"] for row in found["alerts"]},
        lag=lag,
        warning=_warning(backend.config, progress, found["chains"]),
        top=TOP,
        **{name: found[name] for name in ("agents", "tools", "rules", "chains")},
    )


async def _usual_range(backend: Backend) -> str:
    """The default range: a day, or less on a stack so young that a day's calls would be one bar."""
    first = await backend.store.query("SELECT time FROM summaries ORDER BY call_id LIMIT 1")
    age = (datetime.now(UTC) - first[0]["time"]).total_seconds() if first else 0
    return next((name for name in ("1m", "5m", "1h") if age < RANGES[name]), "24h")


def _chart(window: Window, rows: list[Row], columns: dict[str, str], kind: str) -> dict[str, Any]:
    """What console.js draws, and what the table under the chart lists."""
    by_start, buckets = {row["start"]: row for row in rows}, window.buckets()
    clock = "%H:%M:%S" if window.step < 60 else "%H:%M" if window.step < 1800 else "%b %d %H:%M"
    return {
        "kind": kind,
        "labels": [f"{start:{clock if window.step < _DAY else '%Y-%m-%d'}}" for start in buckets],
        "links": [link("/calls", bucket.bounds) for bucket in buckets.values()],
        "series": [
            {"name": name, "points": [by_start.get(start, {}).get(column) for start in buckets]}
            for name, column in columns.items()
        ],
    }


def _matrix(rows: list[Row]) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    cells: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for row in rows:
        totals[row["class"]] += row["calls"]
        cells[row["route"], row["direction"]][row["class"]] = row["calls"]
    highest = max((row["calls"] for row in rows), default=0)
    return {"names": [name for name, _ in totals.most_common()], "cells": cells, "highest": highest}


def _stages(config: Config) -> tuple[dict[str, int], dict[str, int]]:
    """Each stage's lag, and when it last advanced, from the processors that share this data directory."""
    from prometheus_client.parser import text_string_to_metric_families

    families = {it.name: it.samples for it in text_string_to_metric_families(metrics.render(config).decode())}
    lag, progress = (
        {sample.labels["stage"]: int(sample.value) for sample in families.get(metric.name, ())}
        for metric in (metrics.STAGE_LAG, metrics.STAGE_PROGRESS)
    )
    return lag, progress


def _warning(config: Config, progress: dict[str, int], chains: list[Row]) -> str:
    """Why the figures may be out of date, if they may be."""
    now = datetime.now(UTC).timestamp()
    if stalled := [stage for stage, time in progress.items() if now - time > STALLED_SECONDS]:
        return f"These stages have stopped advancing: {', '.join(stalled)}."
    if not progress and not config.kafka:
        return "The processors are not running."
    if chains and now - max(row["signed_at"] for row in chains).timestamp() > UNSIGNED_SECONDS:
        return "No checkpoint has been signed for minutes, so the processors seem to have stopped."
    return ""
