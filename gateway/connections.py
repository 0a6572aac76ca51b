"""HTTP/1.1 requests to one origin, on aiohttp's connection pool, writer and parser.

This is the layer below `ClientSession`, whose cookies, proxies, redirects and extra task for each body the
gateway has no use for. Leaving them out halves the cost of relaying a small call.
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

    __slots__ = ("_connection", "_timer", "content", "headers", "status")
    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        """Keeps the connection only if both messages were whole. Dropping it cancels the call."""
        if self._timer:
            self._timer.cancel()
        transport = self._connection.transport
        if transport and (transport.get_write_buffer_size() or not hasattr(self, "content")):
            transport.abort()
            self._connection.close()
        self._connection.release()

    async def _receive(self, waits: Waits | None) -> None:
        protocol, loop = self._connection.protocol, asyncio.get_running_loop()
        assert protocol is not None
        started = loop.time()
        if waits:
            expiry = aiohttp.SocketTimeoutError if waits.idle < waits.total else TimeoutError
            self._timer = loop.call_later(min(waits), lambda: protocol.set_exception(expiry()))
        head, content = await protocol.read()
        while 100 <= head.code < 200 and head.code != 101:
            head, content = await protocol.read()
        self.status, self.headers, self.content = head.code, head.headers, content
        if waits and self._timer:
            self._timer.cancel()
            # Most replies arrive whole, and need no further timer.
            if not content.is_eof():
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
        self, method: str, url: URL, headers: dict[str, str], body: bytes, waits: Waits | None
    ) -> Response:
        """Returns once the head has arrived. `url` must be of this origin."""
        connection = await self._pool.connect(self._origin, [], self._connect)
        response, protocol = Response(connection), connection.protocol
        try:
            assert protocol is not None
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
            response.close()
            raise
        return response

    async def close(self) -> None:
        await self._pool.close()
