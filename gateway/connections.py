"""HTTP/1.1 requests to one origin, on aiohttp's connection pool, writer and parser.

This is the layer below `ClientSession`, whose cookies, proxies, redirects and extra task for each body the
gateway has no use for. Each adds to the cost of every call.
"""

import asyncio
import ssl
from typing import NamedTuple

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

# Below the five seconds after which uvicorn and Node close an idle connection, perhaps under a request.
KEEP_ALIVE_SECONDS = 4

_USUAL_HEADERS = {"Accept-Encoding": "gzip, deflate", "User-Agent": "customs"}


class Waits(NamedTuple):
    """In seconds."""

    idle: float
    total: float


class Response:
    """Must be closed. Reading `content` raises SocketTimeoutError when idle, and TimeoutError when late."""

    __slots__ = ("_connection", "_protocol", "_timer", "content", "headers", "status")
    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader

    def __init__(self, connection: Connection) -> None:
        assert connection.protocol is not None
        self._connection, self._protocol = connection, connection.protocol
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        """Keeps the connection for another request, if both messages were whole."""
        transport = self._connection.transport
        if transport is None or transport.get_write_buffer_size() or self._protocol.should_close:
            return self.abort()
        self.stop_timers()
        self._protocol._parser = None  # whatever arrives now was not asked for, and marks it `should_close`
        return self._connection.release()

    def abort(self) -> None:
        """Dropping the connection is also how a call is cancelled."""
        self.stop_timers()
        if transport := self._connection.transport:
            transport.abort()
        self._connection.close()

    def stop_timers(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = self._protocol.read_timeout = None
            self._protocol.start_timeout()

    def arrived(self) -> bytes:
        """What can be read without waiting. A stream that is cut short still gives what came before."""
        if isinstance(self.content.exception(), aiohttp.ClientPayloadError):
            return self.content._read_nowait(-1)
        return self.content.read_nowait()

    async def _receive(self, waits: Waits) -> None:
        protocol, loop = self._protocol, asyncio.get_running_loop()
        started = loop.time()
        expiry = aiohttp.SocketTimeoutError if waits.idle < waits.total else TimeoutError
        self._timer = loop.call_later(min(waits), lambda: protocol.set_exception(expiry()))
        head, content = await protocol.read()
        while 100 <= head.code < 200 and head.code != 101:
            head, content = await protocol.read()
        self.status, self.headers, self.content = head.code, head.headers, content
        self.stop_timers()
        if not content.is_eof():  # most replies arrive whole, and need no further timer
            self._timer = loop.call_at(started + waits.total, content.set_exception, TimeoutError())
            protocol.read_timeout = waits.idle
            protocol.start_timeout()


class Connections:
    def __init__(
        self, url: URL, tls: ssl.SSLContext | None, connect_seconds: float, header_bytes: int
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._pool = aiohttp.TCPConnector(limit=0, ssl=tls or True, keepalive_timeout=KEEP_ALIVE_SECONDS)
        self._origin = aiohttp.ClientRequest("POST", url, loop=self._loop)
        self._connect = aiohttp.ClientTimeout(connect=connect_seconds, sock_connect=connect_seconds)
        self._header_bytes = header_bytes
        self._usual = CIMultiDict(_USUAL_HEADERS, Host=self._origin.headers["Host"])

    async def request(
        self, method: str, url: URL, headers: dict[str, str], body: bytes, waits: Waits
    ) -> Response:
        """Returns once the head has arrived. `url` must be of this origin."""
        while True:
            response = Response(await self._pool.connect(self._origin, [], self._connect))
            if not (protocol := response._protocol).should_close:
                break
            response.abort()  # the server spoke out of turn, perhaps to the previous caller
        try:
            protocol.set_response_params(read_until_eof=True, max_field_size=self._header_bytes)
            sent = self._usual.copy()
            sent.update(headers)
            if body:
                sent["Content-Length"] = str(len(body))
            writer = StreamWriter(protocol, self._loop)
            await writer.write_headers(f"{method} {url.raw_path_qs} HTTP/1.1", sent)
            await writer.write(body, drain=False)
            await response._receive(waits)
        except BaseException:
            response.abort()
            raise
        return response

    async def close(self) -> None:
        await self._pool.close()
