"""The gateway's cost, beside a bare aiohttp relay's, in interleaved rounds.

./run benchmark gateway [--rounds N] [--seconds S] [SECTION or CASE ...]
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import uvloop

from infra.http import raise_file_limit
from infra.log.journal import Journal
from tests.benchmarks.traffic import payloads
from tests.benchmarks.traffic.wire import CannedUpstream, load, request_bytes
from tests.support.programs import CUSTOMS, free_port, running
from tests.support.stack import Stack
from tests.support.workspace import Workspace

KB, MB = 1024, 1024 * 1024
HERE = Path(__file__).parent / "traffic"
GREETING = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "load", "version": "1"},
}


@dataclass
class Case:
    name: str
    size: int = KB
    kind: str = "orders"
    sse: bool = False
    argument_bytes: int = 0
    tokens: int = 1
    legacy: bool = False
    agents: int = 1
    settings: dict = field(default_factory=dict)
    kafka: bool = False
    peer: bool = False
    way: str = ""  # endpoint, stdio, or a server of the other era; the yardstick is then the plain route


SIZES = {"1 KB": KB, "32 KB": 32 * KB, "1 MB": MB}
SECTIONS = {
    "main": [Case(name, size) for name, size in SIZES.items()],
    "prose": [Case(f"prose, {name}", size, "prose") for name, size in SIZES.items()],
    "ways": [
        Case("through an endpoint", way="endpoint"),
        Case("over stdio", way="stdio"),
        Case("to a 2025 server", way="legacy"),
        Case("from a 2025 client", way="modern", legacy=True),
    ],
    "variants": [
        *(Case(f"sparse, {name}", size, "sparse") for name, size in list(SIZES.items())[1:]),
        *(Case(f"SSE, {name}", size, sse=True) for name, size in SIZES.items()),
        *(Case(f"arguments of {name}", argument_bytes=size) for name, size in list(SIZES.items())[1:]),
        Case("1,000 tokens", tokens=1000),
        Case("1,000 agents, 10,000 tools", tokens=1000, agents=1000),
        Case("legacy session", legacy=True),
        Case("two workers", settings={"workers": 2}),
    ],
    "kafka": [Case(f"Kafka, {name}", size, kafka=True) for name, size in SIZES.items()],
    "peer": [Case(f"FastMCP's proxy, {name}", size, peer=True) for name, size in SIZES.items()],
    "wide": [
        *(
            Case(f"{kind}, {size // KB} KB", size, kind)
            for kind in ("foreign", "nested", "image", "dense")
            for size in (100 * KB, 1000 * KB)
        ),
        *(Case(f"list of {count} tools", count, "tools") for count in (200, 2000)),
    ],
}


def family(process):
    parent = psutil.Process(process.pid)
    members = [parent, *parent.children(recursive=True)]
    return [each for each in members if "canned_child.py" not in " ".join(each.cmdline())]  # it is the server


def cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in family(process))


def port_of(stack):
    return int(stack.base.rpartition(":")[2])


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


class Bench:
    def __init__(self, folder, upstream, upstream_url, options):
        self.folder, self.upstream, self.upstream_url, self.options = (
            Path(folder),
            upstream,
            upstream_url,
            options,
        )

    @contextlib.asynccontextmanager
    async def started(self, manager):
        """Starting and stopping block, and this loop must go on serving as the upstream."""
        value = await asyncio.to_thread(manager.__enter__)
        try:
            yield value
        finally:
            await asyncio.to_thread(manager.__exit__, None, None, None)

    def program(self, python, script, port):
        return self.started(
            running([python, "-P", HERE / script, port, self.upstream_url], self.folder / "log", port=port)
        )

    def stack(self, case):
        tools = ["tool_*"] if case.agents == 1 else ["tool_0"]
        agents = {
            f"bot{a}": {"tools": [*tools, *(f"other_{a}_{t}" for t in range(10))]} for a in range(case.agents)
        }
        route = {"upstream": self.upstream_url, "legacy": case.legacy, "agents": agents}
        if case.way == "stdio":
            route["upstream"] = {
                "command": [sys.executable, "-P", str(HERE / "canned_child.py"), str(case.size)]
            }
        elif case.way == "endpoint":
            case.settings["endpoints"] = {"all": {"routes": ["crm"]}}
        elif case.way:
            route["upstream"] = self.upstream_url.replace("/mcp", f"/{case.way}")
        if case.kafka:
            from tests.support.kafka import kafka_settings

            case.settings["kafka"] = kafka_settings()
        return Stack(tempfile.mkdtemp(dir=self.folder), routes={"crm": route}, **case.settings)

    async def requests(self, stack, case, port, method=None, **params):
        door, tool = ("all", "crm_tool_0") if case.way == "endpoint" else ("crm", "tool_0")
        tokens = [
            stack.token(door, person=f"person-{n}", agent=f"bot{n % case.agents}") for n in range(case.tokens)
        ]
        method, session, made = method or ("tools/list" if case.kind == "tools" else "tools/call"), {}, []
        if case.legacy and port == port_of(stack):
            opened = await asyncio.to_thread(
                stack.send, "initialize", GREETING, token=tokens[0], modern=False
            )
            session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
        for number in range(max(8, case.tokens)):
            call = {"name": tool, **params, "arguments": payloads.arguments(case.argument_bytes, number)}
            options = {"token": tokens[number % case.tokens], "modern": not case.legacy, "headers": session}
            _, _, body, headers, _ = stack.request(method, call if method == "tools/call" else {}, **options)
            made.append(
                request_bytes(
                    port,
                    f"/{door}/mcp",
                    json.dumps(json.loads(body), separators=(",", ":")).encode(),
                    headers,
                )
            )
        return made

    def answer_with(self, case):
        self.upstream.set(
            [payloads.result(case.kind, case.size, seed) for seed in range(8)], case.sse, case.kind == "tools"
        )

    async def compare(self, case):
        self.answer_with(case)
        stack, relay_port = await asyncio.to_thread(self.stack, case), free_port()
        if case.peer:
            from tests.support.third_party import python_bin

            subject = self.program(python_bin() / "python", "fastmcp_proxy.py", port_of(stack))
        else:
            subject = self.started(stack.running("gateway"))
        plain = replace(case, way="", settings={}) if case.way else case
        if self.options.against or case.way:
            other = await asyncio.to_thread(self.stack, plain)
            yardstick = self.started(other.running("gateway", program=self.options.against or CUSTOMS))
            relay_port = port_of(other)
        else:
            other, yardstick = stack, self.program(sys.executable, "bare_relay.py", relay_port)
        async with yardstick as relay, subject as gateway:
            sides = [
                (process, port, await self.requests(owner, its, port), [])
                for process, port, owner, its in (
                    (relay, relay_port, other, plain),
                    (gateway, port_of(stack), stack, case),
                )
            ]
            for _, port, requests, _ in sides:
                await load(port, requests, 1, 0)
                await load(port, requests, 16, 1)
            for _ in range(self.options.rounds):
                for process, port, requests, costs in sides:
                    before = cpu_seconds(process)
                    calls = len(await load(port, requests, 16, self.options.seconds))
                    costs.append((cpu_seconds(process) - before) / calls * 1e6)
        bare, ours = sides[0][3], sides[1][3]
        ratios = [mine / theirs for mine, theirs in zip(ours, bare, strict=True)]
        medians = " | ".join(f"{statistics.median(costs):,.0f}" for costs in (bare, ours))
        print(f"| {case.name} | {medians} | {spread(ratios)} |", flush=True)

    async def listing(self):
        self.upstream.set([payloads.result("tools", 50, 0)], lists=True)
        route = {"upstream": self.upstream_url, "agents": {"bot0": {"tools": ["*"]}}}
        routes, case = {f"server{n}": route for n in range(20)}, Case("listing", kind="tools", way="endpoint")
        stack = Stack(
            tempfile.mkdtemp(dir=self.folder), routes=routes, endpoints={"all": {"routes": [*routes]}}
        )
        async with self.started(stack.running("gateway")) as process:
            listed = await asyncio.to_thread(
                stack.send, "tools/list", route="all", token=stack.token("all", agent="bot0")
            )
            assert len(listed.result["tools"]) == 1000
            requests, costs = await self.requests(stack, case, port_of(stack)), []
            await load(port_of(stack), requests, 1, 1)
            for _ in range(self.options.rounds):
                before = cpu_seconds(process)
                calls = len(await load(port_of(stack), requests, 1, self.options.seconds))
                costs.append((cpu_seconds(process) - before) / calls * 1e3)
        print(f"A warm list of 20 servers and 1,000 tools: {spread(costs, 1)} ms of CPU")

    async def restoring(self):
        """The gateway's decisions alone, with no socket and no record."""
        workspace = Workspace(Path(tempfile.mkdtemp(dir=self.folder)))
        for kind, size in itertools.product(("prose", "orders"), (32 * KB, MB)):
            text = payloads.result(kind, size, 0)["content"][0]["text"]
            workspace.files["a"] = text
            seen, rounds = workspace.read("a"), range(self.options.rounds)
            read = [timed(workspace.read, "a", clock=time.process_time) * 1e3 for _ in rounds]
            write = [timed(workspace.write, "a", seen, clock=time.process_time) * 1e3 for _ in rounds]
            assert workspace.files["a"] == text
            print(
                f"A file of {kind}, {size // KB} KB, with {seen.count('[CUSTOMS-')} stand-ins: "
                f"read {spread(read, 1)}, written back {spread(write, 1)} ms of CPU"
            )

    async def latency(self):
        case = Case("latency")
        self.answer_with(case)
        stack, added, beyond, stalls = self.stack(case), [], [], []
        self.upstream.big = json.dumps(payloads.result("orders", 16 * MB, 0)).encode()
        async with self.started(stack.running("gateway")):
            port = port_of(stack)
            small, big = await self.requests(stack, case, port), await self.requests(stack, case, port, big=1)
            direct = await self.requests(stack, case, relay_port := int(self.upstream_url.split(":")[2][:-4]))
            with contextlib.closing(Journal(self.folder / "probe.db")) as journal:
                for _ in range(self.options.rounds):
                    through, straight = [
                        statistics.median(await load(*side, 1, 1))
                        for side in ((port, small), (relay_port, direct))
                    ]
                    writes = [timed(journal.append, [os.urandom(KB)]) for _ in range(200)]
                    added.append((through - straight) * 1e3)
                    beyond.append(added[-1] - 2 * statistics.median(writes) * 1e3)
                    beside, _ = await asyncio.gather(load(port, small, 4, 3), load(port, big, 1, 3))
                    stalls.append(statistics.quantiles(beside, n=100)[98] * 1e3)
        print(f"Added median latency: {spread(added)} ms; beyond two durable writes: {spread(beyond)} ms")
        print(f"p99 of small calls beside 16 MB results: {spread(stalls, 1)} ms")

    async def memory(self):
        case = Case("memory")
        self.answer_with(case)
        stack = self.stack(case)
        async with self.started(stack.running("gateway")) as process:
            port, resident = port_of(stack), lambda: psutil.Process(process.pid).memory_info().rss // MB
            requests = await self.requests(stack, case, port)
            await load(port, requests, 1, 0)
            print(f"Memory when idle: {resident()} MB")
            calls, marks = 0, []
            while calls < self.options.calls:
                calls += len(await load(port, requests, 16, 10))
                marks.append(resident())
            print(f"Memory over {calls:,} calls: first {marks[0]}, last {marks[-1]}, most {max(marks)} MB")
            listen, streams = (await self.requests(stack, case, port, "subscriptions/listen"))[0], []
            for _ in range(5000):
                streams.append(await asyncio.open_connection("127.0.0.1", port))
                streams[-1][1].write(listen)
            for reader, _ in streams:
                assert b"text/event-stream" in await reader.readuntil(b"\r\n\r\n")
            print(f"Memory with 5,000 open streams: {resident()} MB")
            for _, writer in streams:
                writer.close()

    async def startup(self):
        helps = [
            timed(subprocess.run, [CUSTOMS, "--help"], capture_output=True)
            for _ in range(self.options.rounds)
        ]
        starts = []
        for _ in range(self.options.rounds):
            stack, started = self.stack(Case("startup")), time.perf_counter()
            async with self.started(stack.running("gateway")):
                starts.append(time.perf_counter() - started)
        print(f"customs --help: {spread(helps)} s; customs gateway ready: {spread(starts)} s")


def timed(work, *arguments, clock=time.perf_counter, **options):
    started = clock()
    work(*arguments, **options)
    return clock() - started


async def main(options):
    upstream, port = CannedUpstream(), free_port()
    await asyncio.start_server(upstream.serve, "127.0.0.1", port, limit=1 << 22, backlog=8192)
    with tempfile.TemporaryDirectory(prefix="customs-benchmark-") as folder:
        bench = Bench(folder, upstream, f"http://127.0.0.1:{port}/mcp", options)
        print("| Case | Relay, µs of CPU a call | Gateway, µs | Ratio: median (range) |\n|---|---|---|---|")
        for section, cases in SECTIONS.items():
            for case in cases:
                if not options.only or section in options.only or case.name in options.only:
                    await bench.compare(case)
        for section in (bench.listing, bench.restoring, bench.latency, bench.memory, bench.startup):
            if not options.only or section.__name__ in options.only:
                await section()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only",
        nargs="*",
        help=f"{', '.join(SECTIONS)}, listing, restoring, latency, memory, startup, or a case's name",
    )
    parser.add_argument("--against", help="another installation's `customs`, to take the relay's place")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="of load on each side in each round")
    parser.add_argument("--calls", type=int, default=1_000_000, help="over which memory is watched")
    raise_file_limit()
    uvloop.run(main(parser.parse_args()))
