"""Hands a call to the worker that holds its conversation: a person's child, a session, or a paused round."""

import fcntl
import os
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson
from cachetools import LRUCache
from yarl import URL

from gateway.client import Client
from gateway.exchange.answers import Answer
from gateway.exchange.values import Opened, Request
from gateway.policy.snapshot import ServedRoute
from gateway.protocol import sse
from gateway.protocol.messages import QUIET
from gateway.upstream.connections import Connections
from gateway.upstream.http import HttpTransport
from gateway.upstream.translation.sessions import is_ours
from gateway.upstream.translation.to_legacy import worker_of
from gateway.upstream.transport import SESSION, Outgoing
from infra.files import private_folder
from schemas.clock import Clock
from schemas.config import Config
from schemas.config.routes import Program

CONNECT_SECONDS = 2

_HOP_BY_HOP = (
    "host",
    "connection",
    "content-length",
    "content-encoding",
    "content-type",
    "transfer-encoding",
    "accept-encoding",
    "user-agent",
    "expect",
    "origin",
)
_RETURNED = ("content-type", "cache-control", "x-accel-buffering", SESSION, "retry-after", "www-authenticate")


class Workers:
    """One stack's workers. Each holds the lock on a numbered file, which names its loopback port."""

    def __init__(self, config: Config, clock: Clock) -> None:
        self.count, self.own = config.workers, 0
        self._folder, self._clock = config.data_dir / "workers", clock
        # Those of a stack that is still stopping have files of their own.
        self._stack = f"{socket.gethostname()}-{os.getppid()}"
        self._transports: LRUCache[str, HttpTransport] = LRUCache(2 * self.count)  # by port

    @contextmanager
    def numbered(self) -> Iterator[Path]:
        """Takes the first free number, and gives the file for its port."""
        for number in range(self.count):
            path = private_folder(self._folder) / f"{self._stack}-{number}"
            with path.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                self.own = number
                file.truncate(0)
                try:
                    yield path
                finally:
                    path.unlink(missing_ok=True)
                return
        raise BlockingIOError(f"every worker's file in {self._folder} is in use")

    def home_of(self, route: ServedRoute, opened: Opened, person: str, converses: bool) -> int:
        """The worker that is to serve the call. `converses` if it is known to need a session of ours."""
        state = opened.edits.get(("params", "requestState"))
        if state and (worker := worker_of(orjson.loads(state))) is not None:
            return worker
        if isinstance(program := route.settings.upstream, Program):
            return zlib.crc32((route.name if program.shared else person).encode()) % self.count
        is_stateful = converses or is_ours(opened.session.get(SESSION, ""))
        return zlib.crc32(person.encode()) % self.count if is_stateful else self.own

    async def hand_on(self, worker: int, route: ServedRoute, request: Request, client: Client) -> Answer:
        """The other worker decides and records the call. Raises an UpstreamFault if it fails."""
        message, timeouts = request.message, route.settings.timeouts
        headers = {name: value for name, value in request.headers.items() if name not in _HOP_BY_HOP}
        # The other worker's own limits come first, and explain themselves.
        outgoing = Outgoing(
            message.method, message.raw, headers, client.hold, timeouts.total + 60, timeouts.total + 60
        )
        transport = self._transport(worker, client)
        reply = await transport.send(outgoing, transport.url / (route.endpoint or "-") / route.name)
        try:
            returned = {name.title(): reply.headers[name] for name in _RETURNED if name in reply.headers}
            if reply.streamed:
                await client.stream(returned, b"")
            while frame := await reply.read():
                client.hold.keep_result()
                if not reply.streamed:
                    return Answer(reply.status, frame.data, returned)
                await client.stream(
                    returned, sse.KEEP_ALIVE if frame is QUIET or not frame.event else frame.event.raw
                )
                client.hold.settle()
            return Answer(200, b"", returned)
        finally:
            reply.close(reply.arrived)

    def _transport(self, worker: int, client: Client) -> HttpTransport:
        port = "1"  # at which nothing listens
        with suppress(OSError):
            port = (self._folder / f"{self._stack}-{worker}").read_text() or port
        if port not in self._transports:
            url, limit = URL(f"http://127.0.0.1:{port}"), client.hold.limits.header_bytes
            self._transports[port] = HttpTransport(
                Connections(url, None, CONNECT_SECONDS, limit), self._clock
            )
        return self._transports[port]
