"""Times the store.

    python -m tests.benchmarks.store sink             chain and sink, stored size, verification with bodies
    python -m tests.benchmarks.store growth           the commands at a usual size, ten times that, and 200 KB
    python -m tests.benchmarks.store verify FOLDER    on a store that tests.benchmarks.history filled

CPU time is the whole process's, so it includes ClickHouse's engine and its background merges.
"""

import contextlib
import itertools
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from console.services.evidence import own_trust
from infra.store import open_store
from processors.evidence.bundles import verify_bundle
from processors.evidence.stored import verify_store
from schemas.log import Entry
from tests.benchmarks.history import configuration
from tests.support.programs import CUSTOMS
from tests.support.traffic import call_events, finding
from tests.support.trail import open_trail

RUNS = 3
SIZES = ((20_000, 0), (200_000, 0), (3_000, 200_000))  # calls, and bytes added to each result
POLICY = "routes: {crm: {upstream: 'https://crm.example.com', agents: {support-bot: {tools: ['tool_*']}}}}"
SINK_EVENTS = 100_000


@contextlib.contextmanager
def rate(what, amount, unit):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{what:44} {amount / cpu:9,.0f} {unit} per CPU-second {amount / wall:9,.0f} per second")


def traffic(count, padding=0):
    """Events of about 1 KB unless padded, from 5,000 people. All have trace context, a third a finding."""
    words = [os.urandom(random.randint(2, 4)).hex() for _ in range(5000)]
    for number in range(count // 2):
        masked = {"closing": {"decision": "redact", "classes": ["email"]}, "findings": [finding(str(number))]}
        yield from call_events(
            f"person-{random.randrange(5000)}",
            arguments=" ".join(random.choices(words, k=30)).encode(),
            result=" ".join(random.choices(words, k=70)).encode() + os.urandom(padding // 2).hex().encode(),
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


def measured(*arguments):
    """The CPU seconds, peak megabytes and output of one run of the installed command."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([CUSTOMS, *map(str, arguments)], stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, arguments
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024, sum(1 for _ in output)


def fill(folder, calls, padding):
    with open_trail(Path(folder), POLICY) as trail:
        entries = (
            Entry("a", offset, value) for offset, value in enumerate(traffic(2 * int(calls), int(padding)))
        )
        while batch := list(itertools.islice(entries, 200 if int(padding) else 10_000)):
            trail.ledger.process(batch)


def growth():
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), defaultdict(list)
        (folder / "candidate.yaml").write_text(POLICY.replace("tool_*", "tool_1*"))
        commands = {
            "audit calls --format jsonl": (),
            "audit calls --format csv": (),
            "audit export": (),
            "audit verify": (),
            "policy replay --format jsonl": (folder / "candidate.yaml",),
        }
        for calls, padding in SIZES:
            (folder / str(calls)).mkdir()
            # In another process, because a child's peak memory starts from its parent's.
            filling = [
                sys.executable,
                "-m",
                __spec__.name,
                "fill",
                folder / str(calls),
                str(calls),
                str(padding),
            ]
            subprocess.run(filling, check=True)
        for _, (command, more), (calls, _) in itertools.product(range(RUNS), commands.items(), SIZES):
            path = folder / str(calls) / "customs.yaml"
            results[command, calls].append(measured(*command.split(), *more, "-c", path))
    for (command, calls), runs in results.items():
        cpu, memory, lines = zip(*runs, strict=True)
        spread = f"{statistics.median(cpu):.1f} CPU-s ({min(cpu):.1f} to {max(cpu):.1f})"
        print(f"{command:30} {calls:7,} calls  {spread}, {max(memory)} MB, {lines[0]:,} lines")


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
    {"sink": sink, "growth": growth, "fill": fill, "verify": verify}[sys.argv[1]](*sys.argv[2:])
