"""Times the log and the processors.

    python -m tests.benchmarks.pipeline [append] [stages] [saturated] [workers] [latency] [failover]

CPU time is the whole process's. With the embedded store, that includes ClickHouse's engine; it never includes
the broker, which is `customs kafka` on the same machine.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import random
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
from infra.tasks import run_together
from processors.pipeline import open_pipeline
from processors.runners.embedded import JournalRunner
from processors.runners.faust_app import FaustRunner
from schemas import events
from schemas.log import Topic
from tests.benchmarks.traffic import payloads
from tests.support import clickhouse
from tests.support.kafka import kafka_settings, shared_broker
from tests.support.programs import eventually, free_port
from tests.support.stack import EVERYTHING, Stack, fetch
from tests.support.upstream import Upstream, tool

RUNS = int(os.environ.get("RUNS", 3))
RECORDED_CALLS = 1000
GATEWAY_CALLS = 2500  # a second, from one saturated worker
SATURATED_SECONDS = 20
EVENTS = 100_000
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


@functools.cache
def recorded():
    """A real gateway's events, for calls with a result of 1 KB that holds prose and personal data."""
    with Upstream([tool("search")]).running() as upstream:
        routes = {"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}}
        with scratch_stack("journal", routes=routes) as stack, stack.running("gateway"):
            token = stack.token()
            for seed in range(RECORDED_CALLS):
                upstream.answers["search"] = payloads.result("orders", 1000, seed)
                assert stack.call("search", payloads.arguments(0, seed), token=token).result
            found = stack.events()
    calls = [event for event in found if event["record"]["kind"] in ("call", "close")]
    return list(zip(calls[::2], calls[1::2], strict=True))


def traffic(count):
    """Keys and values. The recorded calls are made again now, by 1,000 people, with new ids and salts."""
    for pair in random.choices(recorded(), k=count // 2):
        fresh = {
            "call": events.new_call_id(),
            "time": events.now(),
            "person": f"person-{random.randrange(1000)}",
        }
        for event in pair:
            body = dict(event["body"])
            yield fresh["person"], events.encode(event["record"] | fresh, body, body["payload"].encode())


async def fill(config, count=EVENTS, rate=math.inf):
    """`rate` is in events a second."""
    async with open_log(config) as log:
        began = time.monotonic()
        for sent in range(0, count, 250):
            await asyncio.sleep(began + sent / rate - time.monotonic())
            await asyncio.gather(*(log.append(Topic.EVENTS, *each) for each in traffic(250)))
        return time.monotonic() - began


class Processors:
    """Real `customs processors`, which share a data directory."""

    def __init__(self, exits, stack, count, *options):
        self.processes = []
        for self.port in [free_port() for _ in range(count)]:
            health = ("--health-listen", f"127.0.0.1:{self.port}")
            started = exits.enter_context(stack.running("processors", *options, *health, port=self.port))
            self.processes.append(psutil.Process(started.pid))
        time.sleep(6)  # the stages are built, and the groups settle

    def cpu(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def finished(self, stage):
        lines = fetch(f"http://127.0.0.1:{self.port}/metrics").body.decode().splitlines()
        return sum(float(line.split()[1]) for line in lines if f'entries_total{{stage="{stage}"' in line)


def stages():
    async def measure(config, names):
        await fill(config)
        async with open_pipeline(config, names, patient=True) as pipeline:
            workers, counts = pipeline.workers.values(), metrics.STAGE_ENTRIES.values
            await asyncio.gather(*(asyncio.to_thread(each.stage.check, config) for each in workers))
            with open_store(config) as store:
                store.value("SELECT 1")  # loads the engine, and migrates
            counts.clear()

            async def finished():
                while any(counts.get((name,), 0) < EVENTS for name in pipeline.workers):
                    await asyncio.sleep(0.02)

            cpu = time.process_time()
            with contextlib.closing(JournalRunner(config)) as journals:
                runner = FaustRunner(config.kafka) if config.kafka else journals
                await run_together(
                    finished(), runner.run(workers), *(each.keep_ticking() for each in workers)
                )
            return EVENTS / (time.process_time() - cpu)

    report("an event", [statistics.mean(len(value) for _, value in traffic(10_000))], "bytes")
    kinds = {"chain and sink": ["ledger"], "rules": ["rules"], "deep tier": ["deep"]}
    for log, (what, names) in itertools.product(LOGS, kinds.items()):
        figures = []
        for _ in range(RUNS):
            with scratch_stack(log, deep={"max_lag_seconds": 3600}) as stack:
                figures.append(uvloop.run(measure(load_config(stack.path), names)))
        report(f"{what}, 1 KB events, {log}", figures, "events per CPU-second")


def saturated():
    """Every stage and ClickHouse's engine, on one core, while calls arrive as from a saturated gateway."""

    def measure(log):
        with scratch_stack(log) as stack, contextlib.ExitStack() as exits:
            processors, config = Processors(exits, stack, 1), load_config(stack.path)
            (process,) = processors.processes
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})
            before = processors.cpu()
            seconds = uvloop.run(fill(config, 2 * calls, 2 * GATEWAY_CALLS))
            ended = time.monotonic()
            with open_store(config) as store:
                closed = "SELECT count() FROM records WHERE kind = 'close'"
                eventually(lambda: store.value(closed) >= calls, 300)
                behind = time.monotonic() - ended
                eventually(lambda: processors.finished("deep") >= 2 * calls, 300)
                cpu = processors.cpu() - before
                whole = 100 - 100 * store.value("SELECT countIf(deep_cut) FROM calls") / calls
            return calls / seconds, calls / cpu, behind, whole

    recorded()
    calls = GATEWAY_CALLS * SATURATED_SECONDS
    for log in LOGS:
        offered, handled, behind, whole = zip(*(measure(log) for _ in range(RUNS)), strict=True)
        report(f"offered to all processors, {log}", offered, "calls a second")
        report("  their cost", handled, "calls per CPU-second")
        report("  from the last call to its row", behind, "s", 1)
        report("  classified in full", whole, "%")


def workers():
    """The cost of an event with one Faust worker and with two. ClickHouse is a process of its own."""

    def measure(url, count):
        with (
            scratch_stack("kafka", clickhouse=clickhouse.settings(url)) as stack,
            contextlib.ExitStack() as exits,
        ):
            processors = Processors(exits, stack, count, "--stage", "ledger")
            before = processors.cpu()
            uvloop.run(fill(load_config(stack.path)))
            eventually(lambda: processors.finished("ledger") >= EVENTS, 300)
            return EVENTS / (processors.cpu() - before)

    recorded()
    with tempfile.TemporaryDirectory() as folder, clickhouse.server(folder) as url:
        runs = [[measure(url, count) for count in (1, 2)] for _ in range(RUNS)]
    for count, figures in enumerate(zip(*runs, strict=True), 1):
        what = f"chain and sink, {count} Faust worker(s), without ClickHouse"
        report(what, figures, "events per CPU-second")


def latency():
    """From a blocked call's answer until the store holds its row, and until it holds its alert."""

    def measure(stack, store, name):
        time.sleep(random.random())  # so that calls meet every moment of the batches' cycle
        # One person's alerts about many tools would be counted together.
        stack.call(name, {}, route="closed", token=stack.token("closed", person=name))
        began, waits = time.perf_counter(), []
        for table in ("calls", "alerts"):
            while not store.value(
                f"SELECT count() FROM {table} WHERE target = {{name:String}}", {"name": name}
            ):
                assert time.perf_counter() < began + 60, f"{name} never reached `{table}`"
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


def failover():
    """The first call once the broker has frozen, and the slowest of the twenty after it."""

    def timed(stack, token):
        began = time.perf_counter()
        assert stack.call("echo", {}, token=token).result
        return time.perf_counter() - began

    def measure():
        with scratch_stack("kafka", routes=routes) as stack, stack.running("gateway"):
            timed(stack, token := stack.token())
            time.sleep(2)  # the new topics are ready, and the spool is empty
            with shared_broker().frozen():
                first, *later = (timed(stack, token) for _ in range(21))
            return first, max(later)

    with Upstream([tool("echo")]).running() as upstream:
        routes = {"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}}
        first, later = zip(*(measure() for _ in range(RUNS)), strict=True)
    report("the first call after the broker freezes", first, "s", 2)
    report("  the slowest of the next 20", later, "s", 3)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (append, stages, saturated, workers, latency, failover)}
    for name in sys.argv[1:] or parts:
        parts[name]()
