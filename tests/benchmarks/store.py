"""Times the store.

    python -m tests.benchmarks.store sink             chain and sink, stored size, verification with bodies
    python -m tests.benchmarks.store queries FOLDER   on a store that tests.benchmarks.history filled
    python -m tests.benchmarks.store verify FOLDER

CPU time is the whole process's, so it includes ClickHouse's engine and its background merges.
"""

import contextlib
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from console import queries
from console.commands.audit.shared import own_trust
from console.queries import Filter
from infra.store import open_store
from processors.evidence.bundles import verify_bundle
from processors.evidence.stored import verify_store
from schemas.log import Entry
from tests.benchmarks.history import configuration
from tests.support.traffic import call_events, finding
from tests.support.trail import open_trail

RUNS = 5
SINK_EVENTS = 100_000


@contextlib.contextmanager
def rate(what, amount, unit):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{what:44} {amount / cpu:9,.0f} {unit} per CPU-second {amount / wall:9,.0f} per second")


def traffic(count):
    """Events of about 1 KB, from 5,000 people. Every call has trace context, and a third have a finding."""
    words = [os.urandom(random.randint(2, 4)).hex() for _ in range(5000)]
    for number in range(count // 2):
        masked = {"closing": {"decision": "redact", "classes": ["email"]}, "findings": [finding(str(number))]}
        yield from call_events(
            f"person-{random.randrange(5000)}",
            arguments=" ".join(random.choices(words, k=30)).encode(),
            result=" ".join(random.choices(words, k=70)).encode(),
            target=f"tool_{random.randrange(50)}",
            trace_id=os.urandom(16).hex(),
            span_id=os.urandom(8).hex(),
            **(masked if number % 3 == 0 else {}),
        )


def sink():
    with tempfile.TemporaryDirectory() as folder, open_trail(Path(folder)) as trail:
        entries = [Entry("a", offset, value) for offset, value in enumerate(traffic(2 * SINK_EVENTS))]
        print(f"mean event: {statistics.mean(len(entry.value) for entry in entries):.0f} bytes")
        for start, size in ((0, 10_000), (SINK_EVENTS, 2_000)):
            with rate(f"chain and sink, batches of {size:,}", SINK_EVENTS, "events"):
                for low in range(start, start + SINK_EVENTS, size):
                    trail.ledger.process(entries[low : low + size])
        sizes = "SELECT table, sum(bytes_on_disk) AS size FROM system.parts WHERE active GROUP BY 1"
        print("bytes a call:", {row["table"]: row["size"] // SINK_EVENTS for row in trail.store.query(sizes)})
        megabytes = trail.store.value("SELECT sum(length(body)) FROM bodies") / 1e6
        with rate("verify, bodies apart", len(entries), "records"):
            assert not trail.verify(bodies=False).damage
        with rate("verify with bodies", len(entries), "records"), rate("", megabytes, "MB of bodies"):
            assert not trail.verify().damage
        for bodies in (False, True):
            with rate(f"export, bodies={bodies}", len(entries), "records"):
                lines = trail.export(bodies=bodies)
            with (
                rate("verify the bundle", len(entries), "records"),
                rate("", sum(map(len, lines)) / 1e6, "MB"),
            ):
                assert verify_bundle(lines, trail.trust).records == len(entries)
        with rate("audit rows", SINK_EVENTS, "rows"):
            assert len(trail.rows()) == SINK_EVENTS
        large = [
            event for _ in range(500) for event in call_events(result=os.urandom(100_000).hex().encode())
        ]
    with tempfile.TemporaryDirectory() as folder, open_trail(Path(folder)) as trail:
        trail.append(*large)
        with rate("verify with 200 KB bodies", sum(map(len, large)) / 1e6, "MB"):
            assert not trail.verify().damage


def timed_queries(folder):
    with open_store(configuration(Path(folder))) as store:
        print(f"{queries.count(store, Filter()):,} calls")
        newest = queries.page(store, Filter(), 1)[0]
        middle = queries.page(store, Filter(until=newest["time"] - timedelta(days=15)), 1)[0]

        def aggregate(hours):
            which = Filter(newest["time"] - timedelta(hours=hours), datetime.now(UTC))
            query = f"SELECT toStartOfHour(time), decision, count() FROM calls WHERE {which.sql} GROUP BY ALL"
            return store.query(query, which.parameters)

        def person():
            return f"person-{random.randrange(10_000)}"

        questions = {
            "one person's lineage": lambda: list(queries.lineage(store, person())),
            "one person's audit rows": lambda: list(queries.calls(store, Filter(person=person()))),
            "the latest 100 audit rows": lambda: list(queries.calls(store, Filter(), 100)),
            "one call": lambda: [queries.call(store, middle["call_id"])],
            "one call's events": lambda: queries.call_events(store, middle["call_id"]),
            "newest page": lambda: queries.page(store, Filter(), 50),
            "newest page, blocked, one agent": lambda: queries.page(
                store, Filter(decision="block", agent="agent-3"), 50
            ),
            "newest page, one person": lambda: queries.page(store, Filter(person=person()), 50),
            "newest page, one class": lambda: queries.page(store, Filter(cls="secret"), 50),
            "a page that finds nothing": lambda: queries.page(store, Filter(target="none"), 50),
            "decisions by hour, last hour": lambda: aggregate(1),
            "decisions by hour, 30 days": lambda: aggregate(720),
            "block reasons, 30 days": lambda: store.query(
                "SELECT reason, count() FROM calls WHERE decision = 'block' GROUP BY ALL"
            ),
        }
        for name, ask in questions.items():
            walls, cpu = [], time.process_time()
            for _ in range(RUNS):
                began, rows = time.perf_counter(), len(ask())
                walls.append(time.perf_counter() - began)
            cpu = (time.process_time() - cpu) / RUNS
            spread = f"{statistics.median(walls):.2f} s ({min(walls):.2f} to {max(walls):.2f})"
            print(f"{name:34} {spread}, {cpu:.2f} CPU-s, {rows} rows")


def verify(folder):
    config = configuration(Path(folder))
    with open_store(config) as store:
        records = store.value("SELECT count() FROM records")
        with rate(f"verify {records:,} records", records, "records"):
            report = verify_store(store, own_trust(config), bodies=False)
    assert (report.damage, report.records) == ([], records), report.damage
    print(
        f"peak memory, the engine's included: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB"
    )


if __name__ == "__main__":
    {"sink": sink, "queries": timed_queries, "verify": verify}[sys.argv[1]](*sys.argv[2:])
