"""Callers and servers that misbehave in every known way at once, against one worker with the default limits.

./run benchmark hostile [--seconds S] [CASE ...]
"""

import argparse
import asyncio
import contextlib
import gzip
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import uvloop

from tests.benchmarks.traffic import payloads
from tests.benchmarks.traffic.wire import read_message, request_bytes
from tests.support.programs import free_port, running
from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import tool

MB = 1024 * 1024
GZIP = {"Content-Encoding": "gzip"}
BYSTANDER_SECONDS = 0.02  # between its calls


def prose(size):
    return (payloads.PROSE + ". ") * (size // (len(payloads.PROSE) + 2))


def addresses(size):
    return " ".join(f"user{n}@corp.example" for n in range(size // 23))


def text(words):
    return json.dumps({"content": [{"type": "text", "text": words}]}).encode()


class Server:
    """Answers by the tool's name. A list depends on the route's path."""

    def __init__(self):
        small = json.dumps(payloads.result("orders", 1024, 0)).encode()
        self.results = defaultdict(lambda: small, huge=text(prose(30 * MB)), large=text(prose(16 * MB - 999)))
        self.results["slow"] = text("1 " * 8 * MB)
        note = b'{"jsonrpc":"2.0","method":"a"}'
        self.floods = {
            "comments": (b"text/event-stream", gzip.compress(b":x\n\n" * 10**6)),
            "array": (b"application/json", gzip.compress(b"[%b]" % b",".join([note] * 10**6))),
        }
        self.event = b'data: {"method":"notifications/message","params":%b}\n\n' % text(prose(100_000))
        self.versions, self.long = itertools.count(), prose(4 * MB)

    async def serve(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                head, body = await read_message(reader)
                await self.answer(head.split()[1].decode(), json.loads(body), writer)

    async def answer(self, path, message, writer):
        name, status, kind, more = message["params"].get("name"), 200, b"application/json", b""
        if message["method"] == "subscriptions/listen":
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            while True:
                writer.write(self.event)
                await writer.drain()
                await asyncio.sleep(0.001)
        result = self.listed(path) if message["method"] == "tools/list" else self.results[name]
        parts = [b'{"jsonrpc":"2.0","id":%b,"result":' % json.dumps(message["id"]).encode(), result, b"}"]
        if name in self.floods:
            (kind, *parts), more = self.floods[name], b"Content-Encoding: gzip\r\n"
        elif name == "broken":
            status, parts = 500, [b"it broke"]
        head = b"HTTP/1.1 %d X\r\nContent-Type: %b\r\n%bContent-Length: %d\r\n\r\n"
        writer.writelines([head % (status, kind, more, sum(map(len, parts))), *parts])
        await writer.drain()

    def listed(self, path):
        result = {"tools": [tool("tool_0")]}
        if path == "/vain":
            result = {"tools": [tool("vain", f"{next(self.versions)} {self.long}")]}
        elif path == "/signed":
            result = {"tools": [tool(f"tool_{n}", payloads.PROSE) for n in range(100)]}
        elif path == "/looping":
            result["nextCursor"] = "again"
        return json.dumps(result).encode()


async def serve(port):
    await (await asyncio.start_server(Server().serve, "127.0.0.1", port, limit=1 << 22)).serve_forever()


class Callers:
    def __init__(self, stack):
        self.stack, self.port = stack, int(stack.base.rpartition(":")[2])
        self.answers = defaultdict(Counter)

    def request(self, person, name=None, arguments=None, *, route="bad", agent="bot", path=None, **options):
        params = {"name": name, "arguments": arguments or {}} if name else {}
        method = options.pop("method", "tools/call" if name else "tools/list")
        token = self.stack.token(route, person, agent)
        _, _, body, headers, _ = self.stack.request(method, params, route=route, token=token, **options)
        return request_bytes(self.port, path or f"/{route}/mcp", body, headers)

    async def repeat(self, case, requests, pause=0.0):
        """Sends each request in turn, for ever, and throws the answers away as they come."""
        for request in requests:
            with contextlib.suppress(ConnectionError):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=MB)
                with contextlib.closing(writer):
                    writer.write(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
                    status = (await reader.readline())[9:12].decode()
                    while await reader.read(MB):
                        pass
                    self.answers[case][status] += 1
            await asyncio.sleep(pause)

    async def never_read(self, case, request):
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(request)
            self.answers[case]["unread"] += 1
            await asyncio.Event().wait()

    def cases(self):
        """For each case, a function that gives its callers."""
        request, again = self.request, itertools.repeat
        long, bomb = {"text": prose(2 * MB)}, gzip.compress(b"[" + b"{}," * 10**7 + b"{}]")
        dense = {"text": addresses(38 * MB // 10)}
        refused = [
            request("refused", "tool_0", long | {"to": "ana@corp.example"}),
            request("refused", "tool_0", long, agent="limited"),
            request("refused", "broken", long),
        ]
        report = {"path": "/v1/traces", "agent": "suspended", "body": bomb, "headers": GZIP}
        looping = {
            "refusals": lambda: [itertools.cycle(refused)],
            "bombs": lambda: [again(request("bomber", agent="nobody", body=bomb, headers=GZIP))] * 4,
            "dense": lambda: [again(request("dense", "tool_0", dense, agent="limited"))] * 8,
            "reports": lambda: [again(request("reporter", **report))],
            "floods": lambda: [again(request("flooded", name)) for name in ("comments", "array")],
            "results": lambda: [again(request(f"large-{n % 4}", "huge", route="large")) for n in range(24)],
            "definitions": lambda: [again(request("lister", route="vain"))],
            "people": lambda: [(request(f"person-{n % 1000}", route="signed") for n in itertools.count())],
            "cursor": lambda: [(request("pager", f"x{n}", route="looping") for n in itertools.count())],
            "names": lambda: [
                (request("guesser", f"made_up_{n}", agent="narrow") for n in itertools.count())
            ],
            "slowest": lambda: [again(request("slow", "slow"))],
        }
        pauses = {"names": 0.015, "people": 0.02}
        cases = {
            case: lambda case=case, make=make: [
                self.repeat(case, each, pauses.get(case, 0.25)) for each in make()
            ]
            for case, make in looping.items()
        }
        cases["unread"] = lambda: [
            *(self.never_read("unread", request("deaf", "large", route="unread")) for _ in range(20)),
            *(self.never_read("unread", request("deaf", method="subscriptions/listen")) for _ in range(5)),
        ]
        return cases


def bystander(port, request, seconds):
    """In a process of its own, so that only the gateway can delay it. Prints each call's latency."""

    async def call_steadily():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        end = time.monotonic() + seconds
        while (started := time.monotonic()) < end:
            writer.write(request)
            head, body = await read_message(reader)
            print(time.monotonic() - started, int(b" 200 " in head[:13] and b'"content"' in body))
            await asyncio.sleep(BYSTANDER_SECONDS)

    uvloop.run(call_steadily())


async def attack(stack, options):
    callers = Callers(stack)
    chosen = [
        each for case, make in callers.cases().items() if case in (options.only or case) for each in make()
    ]
    command = [sys.executable, "-m", __spec__.name, "--bystander", callers.port, "--seconds", options.seconds]
    watcher = await asyncio.create_subprocess_exec(
        *map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    tasks = list(map(asyncio.create_task, chosen))
    printed, _ = await watcher.communicate(callers.request("bystander", "tool_0", route="good"))
    for task in tasks:
        assert task.cancel(), task.exception()
    for case, answers in callers.answers.items():
        print(f"{case}: {', '.join(f'{count} x {status}' for status, count in sorted(answers.items()))}")
    return [(float(seconds), ok == "1") for seconds, ok in map(str.split, printed.decode().splitlines())]


def main(options):
    port = free_port()
    limited = {**EVERYTHING, "rate_limits": [{"calls": 1, "seconds": 3600}]}
    agents = {"bot": EVERYTHING, "suspended": EVERYTHING, "limited": limited, "narrow": {"tools": ["tool_0"]}}
    names = ("good", "bad", "large", "unread", "vain", "signed", "looping")
    routes = {name: {"upstream": f"http://127.0.0.1:{port}/{name}", "agents": agents} for name in names}
    routes["signed"]["credential"] = {"type": "signed"}
    with tempfile.TemporaryDirectory(prefix="customs-benchmark-") as folder:
        stack = Stack(folder, routes=routes, limits=None)
        stack.customs("agents", "suspend", "suspended")
        server = [sys.executable, "-m", __spec__.name, "--server", port]
        with running(server, Path(folder, "server.log"), port=port), stack.running("gateway") as gateway:
            calls = uvloop.run(attack(stack, options))
            status = Path(f"/proc/{gateway.pid}/status").read_text()
            peak, cpu = (
                int(status.partition("VmHWM:")[2].split()[0]) // 1024,
                psutil.Process(gateway.pid).cpu_times(),
            )
            gateway.kill()
        assert '"level":"error"' not in stack.log.read_text(), stack.log.read_text()[-3000:]
    points = statistics.quantiles([seconds * 1000 for seconds, _ in calls], n=100, method="inclusive")
    print(f"Peak memory: {peak} MB; CPU: {cpu.user + cpu.system:.0f} s")
    print(
        f"Bystander: {sum(ok for _, ok in calls)} of {len(calls)} succeeded; median {points[49]:.0f} ms, "
        f"p99 {points[98]:.0f} ms, slowest {max(calls)[0] * 1000:.0f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases, as the output names them")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--server", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--bystander", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.server:
        uvloop.run(serve(options.server))
    elif options.bystander:
        bystander(options.bystander, sys.stdin.buffer.read(), options.seconds)
    else:
        main(options)
