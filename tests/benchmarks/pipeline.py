"""Times the log and the processors.

    python -m tests.benchmarks.pipeline [append] [stages] [workers] [latency]

CPU time is the whole process's. With the embedded store, that includes ClickHouse's engine; it never includes
the broker, which is `customs kafka` on the same machine.
"""

import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time

import psutil
import uvloop

from infra import metrics
from infra.config_file import load_config
from infra.log import open_log
from infra.store import open_store
from processors.embedded import Runner, folder_of
from processors.faust_app import consume
from processors.stages import NAMES, open_pipeline
from processors.worker import run_together
from schemas.log import Topic
from tests.benchmarks.store import traffic
from tests.support import clickhouse
from tests.support.kafka import kafka_settings
from tests.support.programs import eventually, free_port
from tests.support.stack import Stack, fetch
from tests.support.upstream import Upstream, tool

RUNS = 3
EVENTS = 60_000
LOGS = ("journal", "kafka")


def report(what, figures, unit, digits=0):
    middle, low, high = (
        f"{each:,.{digits}f}" for each in (statistics.median(figures), min(figures), max(figures))
    )
    print(f"{what:58} {middle:>8} {unit} ({low} to {high})", flush=True)


@contextlib.contextmanager
def scratch_stack(log, **settings):
    with tempfile.TemporaryDirectory() as folder:
        yield Stack(folder, kafka=kafka_settings(partitions=4) if log == "kafka" else None, **settings)


def append():
    async def measure(config, callers, size, each):
        async def caller(number):
            for _ in range(each):
                await log.append(Topic.EVENTS, f"person-{number}", value)

        value = b"x" * size
        async with open_log(config) as log:
            cpu = time.process_time()
            await asyncio.gather(*map(caller, range(callers)))
            return (time.process_time() - cpu) / callers / each * 1e6

    for log, (callers, size, each) in itertools.product(
        LOGS, [(16, 1, 500), (1, 1, 1000), (16, 32, 100), (16, 256, 15)]
    ):
        with scratch_stack(log) as stack:
            figures = [
                uvloop.run(measure(load_config(stack.path), callers, size * 1000, each)) for _ in range(RUNS)
            ]
        report(f"append {size} KB to {log}, {callers} at once", figures, "µs of CPU")


async def fill(config):
    values = list(traffic(EVENTS))
    async with open_log(config) as log:
        for start in range(0, EVENTS, 500):
            some = enumerate(values[start : start + 500], start)
            await asyncio.gather(*(log.append(Topic.EVENTS, str(n // 2), value) for n, value in some))


def stages():
    async def measure(config, names):
        await fill(config)
        async with open_pipeline(config, names, service=True) as pipeline:
            workers, counts = pipeline.workers.values(), metrics.STAGE_ENTRIES.values
            await asyncio.gather(*(worker.publish([]) for worker in workers))  # builds the stages
            counts.clear()

            async def finished():
                while any(
                    counts.get((name,), 0) < EVENTS for name in {"ledger", "rules", "deep"} & set(names)
                ):
                    await asyncio.sleep(0.02)

            cpu = time.process_time()
            with contextlib.closing(Runner(folder_of(config), pipeline.workers)) as runner:
                shell = [consume(config.kafka, each) for each in workers] if config.kafka else [runner.run()]
                await run_together(finished(), *shell, *(worker.keep_ticking() for worker in workers))
            return EVENTS / (time.process_time() - cpu)

    kinds = {"chain and sink": ["ledger"], "rules": ["rules"], "all processors": NAMES}
    for log, (what, names) in itertools.product(LOGS, kinds.items()):
        figures = []
        for _ in range(RUNS):
            with scratch_stack(log, deep={"max_lag_seconds": 3600}) as stack:
                figures.append(uvloop.run(measure(load_config(stack.path), names)))
        report(f"{what}, 1 KB events, {log}", figures, "events per CPU-second")


def workers():
    """The cost of an event with one Faust worker and with two. ClickHouse is a process of its own."""

    def measure(url, count):
        with (
            scratch_stack("kafka", clickhouse=clickhouse.settings(url)) as stack,
            contextlib.ExitStack() as exits,
        ):
            processes = []
            for port in [free_port() for _ in range(count)]:
                options = ("--stage", "ledger", "--health-listen", f"127.0.0.1:{port}")
                processes.append(
                    psutil.Process(exits.enter_context(stack.running("processors", *options, port=port)).pid)
                )

            def cpu():
                return sum(sum(process.cpu_times()[:2]) for process in processes)

            def chained():
                lines = fetch(f"http://127.0.0.1:{port}/metrics").body.decode().splitlines()
                return sum(float(line.split()[1]) for line in lines if "stage_entries_total{" in line)

            time.sleep(8)  # the group settles
            before = cpu()
            uvloop.run(fill(load_config(stack.path)))
            eventually(lambda: chained() >= EVENTS, 300)
            return EVENTS / (cpu() - before)

    with tempfile.TemporaryDirectory() as folder, clickhouse.server(folder) as url:
        runs = [[measure(url, count) for count in (1, 2)] for _ in range(RUNS)]
    for count, figures in enumerate(zip(*runs, strict=True), 1):
        report(
            f"chain and sink, {count} Faust worker(s), without ClickHouse", figures, "events per CPU-second"
        )


def latency():
    """From a blocked call's answer until the store holds its row, and until it holds its alert."""

    def measure(stack, store, name):
        time.sleep(0.37)
        stack.call(name, {}, route="closed")
        began, waits = time.perf_counter(), []
        for table in ("calls", "alerts"):
            while not store.value(
                f"SELECT count() FROM {table} WHERE target = {{name:String}}", {"name": name}
            ):
                time.sleep(0.05)
            waits.append(time.perf_counter() - began)
        return waits

    for log in LOGS:
        with Upstream([tool("echo")]).running() as upstream:
            routes = {"closed": {"upstream": upstream.url, "agents": {"bot": {}}}}
            with scratch_stack(log, routes=routes) as stack, stack.running():
                eventually((stack.folder / ".customs/store/socket").exists)
                with open_store(load_config(stack.path)) as store:
                    waits = [measure(stack, store, f"tool-{number}") for number in range(21)][1:]
        for what, figures in zip(("row", "alert"), zip(*waits, strict=True), strict=True):
            report(f"from a call to its {what} in ClickHouse, {log}", figures, "s", 2)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (append, stages, workers, latency)}
    for name in sys.argv[1:] or parts:
        parts[name]()
