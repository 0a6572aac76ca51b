"""HTTP/1.1 requests to one origin over kept connections, read by httptools.

aiohttp's `ClientSession` would do, but its cookies, redirects and extra task for each body, which the gateway
has no use for, add a fifth to the cost of a small call.
"""

import asyncio
import base64
import ssl
from collections import deque
from collections.abc import Awaitable, Mapping

import httptools
from yarl import URL

from gateway.refusal import UpstreamFault, upstream_fault

# Below the five seconds after which uvicorn and Node close an idle connection, perhaps under a request.
KEEP_ALIVE_SECONDS = 4
# How long a connection is kept for a stream that has given its reply to end.
LINGER_SECONDS = 1
# Past this much unread, the socket is left alone, which slows the server down.
MAX_UNREAD_BYTES = 512 * 1024
_TICK_SECONDS = 0.001  # uvloop sets no timer for less


def _not_http() -> UpstreamFault:
    return upstream_fault("invalid", "the upstream's reply is not valid HTTP, or is cut short")


class Response:
    """One response as it arrives. httptools calls the `on_` methods. It must be released or aborted."""

    def __init__(self, connection: "_Connection") -> None:
        self.status = 0  # until the head is whole
        self.headers: dict[str, str] = {}  # names in lower case; repeats joined by a line feed
        self.complete = self.reusable = False
        self._connection: _Connection | None = connection
        self._chunks: deque[bytes] = deque()
        self._unread = 0
        self._fault: UpstreamFault | None = None
        self._waiter: asyncio.Future[None] | None = None

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response, which nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
        if not self.status:  # trailers are ignored
            self.headers[key] = f"{self.headers[key]}\n{text}" if key in self.headers else text

    def on_headers_complete(self) -> None:
        assert self._connection and self._connection.parser
        if (status := self._connection.parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status, self.reusable = status, self._connection.parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._unread += len(chunk)
        if self._unread > MAX_UNREAD_BYTES and self._connection:
            self._connection.transport.pause_reading()

    def on_message_complete(self) -> None:
        self.complete = self.status > 0

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def end(self, fault: UpstreamFault | None) -> None:
        """The connection is gone. What has arrived can still be read."""
        delimited = "content-length" in self.headers or "transfer-encoding" in self.headers
        if self.status and not delimited and not fault:
            self.complete = True
        elif not self.complete:
            early = upstream_fault("unreachable", "the upstream closed the connection before it had answered")
            self._fault = fault or (_not_http() if self.status else early)
        self._connection = None
        self.wake()

    @property
    def has_unread(self) -> bool:
        return bool(self._chunks)

    def take(self) -> bytes:
        """The next piece of the body that has arrived, or nothing."""
        if not self._chunks:
            return b""
        chunk = self._chunks.popleft()
        self._unread -= len(chunk)
        return chunk

    def wait(self, seconds: float) -> Awaitable[None]:
        """Until more arrives, or for at most so long. Raises an UpstreamFault if nothing more can."""
        if not self._connection:
            raise self._take_fault()
        self._connection.transport.resume_reading()
        self._connection.wake_within(seconds)
        self._waiter = self._connection.loop.create_future()
        return self._waiter

    def _take_fault(self) -> UpstreamFault:
        """Without keeping it, since its traceback will refer to this response."""
        fault, self._fault = self._fault or _not_http(), None
        return fault

    def release(self) -> None:
        """Keeps the connection for another request, if the response ends now or very soon."""
        if connection := self._connection:
            connection.release()

    def abort(self) -> None:
        """Drops the connection, which is also how a call is cancelled."""
        if connection := self._connection:
            connection.drop()


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: "Connections") -> None:
        self.loop = asyncio.get_running_loop()
        self.parser: httptools.HttpResponseParser | None = None
        self._pool = pool
        self._response: Response | None = None
        self._head_bytes = 0
        self._lingering: asyncio.TimerHandle | None = None
        self._alarm: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def send(self, head: bytes, body: bytes) -> Response:
        self._response, self._head_bytes = Response(self), 0
        self.parser = httptools.HttpResponseParser(self._response)
        self.transport.writelines((head, body))
        return self._response

    def wake_within(self, seconds: float) -> None:
        """Keeps an alarm that will ring sooner. That does no harm, and costs less than a new one."""
        if self._alarm and self._alarm.when() <= self.loop.time() + seconds:
            return
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(max(seconds, _TICK_SECONDS), self._ring)

    def _ring(self) -> None:
        self._alarm = None
        if self._response:
            self._response.wake()

    def data_received(self, data: bytes) -> None:
        if not (self.parser and (response := self._response)):
            return self.drop()  # the server spoke out of turn, perhaps to the previous caller
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.drop(_not_http())
        # Whatever is not body counts as head: interim responses, trailers and chunk extensions too.
        self._head_bytes = 0 if response.has_unread else self._head_bytes + len(data)
        if self._head_bytes > self._pool.header_bytes:
            return self.drop(upstream_fault("invalid", "the upstream's headers are over limits.header_bytes"))
        if self._lingering:
            return self.release() if response.complete else self.drop()
        return response.wake()

    def connection_lost(self, _: Exception | None) -> None:
        self.drop()

    def release(self) -> None:
        assert self._response
        if not self._response.complete:
            self._lingering = self.loop.call_later(LINGER_SECONDS, self.drop)
        elif not self._response.reusable or self.transport.get_write_buffer_size():
            self.drop()
        else:
            self._detach(None)
            self.transport.resume_reading()
            self._pool.keep(self)

    def drop(self, fault: UpstreamFault | None = None) -> None:
        self._detach(fault)
        self._pool.forget(self)
        if self._alarm:
            self._alarm.cancel()
        self.transport.abort()

    def _detach(self, fault: UpstreamFault | None) -> None:
        if self._lingering:
            self._lingering.cancel()
        if self._response:
            self._response.end(fault)
        self._response = self.parser = self._lingering = None


class Connections:
    """The connections to one origin, straight or through a proxy."""

    def __init__(
        self,
        url: URL,
        tls: ssl.SSLContext | None,
        connect_seconds: float,
        header_bytes: int,
        proxy: URL | None = None,
    ) -> None:
        self.url, self.header_bytes = url, header_bytes
        self._proxy, self._connect_seconds = proxy, connect_seconds
        self._tls = (tls or ssl.create_default_context()) if url.scheme == "https" else None
        self._usual = (
            f"Host: {url.host_port_subcomponent}\r\nAccept-Encoding: gzip, deflate\r\nUser-Agent: customs\r\n"
        )
        self._origin, self._to_proxy = "", ""
        if proxy and proxy.user:
            pair = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
            self._to_proxy = f"Proxy-Authorization: Basic {pair}\r\n"
        if proxy and not self._tls:  # plain HTTP is handed to the proxy whole; TLS goes through a tunnel
            self._origin, self._usual = str(url.origin()), self._usual + self._to_proxy
        self._idle: dict[_Connection, float] = {}  # since when, the oldest first
        self._tidying: asyncio.TimerHandle | None = None

    async def request(self, method: str, url: URL, headers: Mapping[str, str], body: bytes) -> Response:
        """Sends the request, and returns before any of its response has arrived."""
        lines = "\r\n".join([*map(": ".join, headers.items()), ""])
        if lines.count("\n") != len(headers) or lines.count("\r") != len(headers):
            raise upstream_fault("not_forwarded", "a header for the upstream holds a line break")
        length = f"Content-Length: {len(body)}\r\n" if body else ""
        head = f"{method} {self._origin}{url.raw_path_qs} HTTP/1.1\r\n{self._usual}{lines}{length}\r\n"
        connection = self._idle.popitem()[0] if self._idle else await self._connect()
        return connection.send(head.encode(errors="surrogateescape"), body)

    async def _connect(self) -> _Connection:
        """Names the cause of a failure without quoting the library, whose messages hold addresses."""
        loop, first = asyncio.get_running_loop(), self._proxy or self.url
        tls = (first.scheme == "https" or None) if self._proxy else self._tls
        assert first.raw_host and first.port
        try:
            async with asyncio.timeout(self._connect_seconds):
                _, connection = await loop.create_connection(
                    lambda: _Connection(self), first.raw_host, first.port, ssl=tls
                )
                if self._proxy and self._tls:
                    await self._tunnel(connection, self._tls)
        except ssl.SSLError:
            raise upstream_fault(
                "unreachable", "TLS to the upstream failed; check the route's `tls`"
            ) from None
        except OSError:
            through = " through the proxy" if self._proxy else ""
            raise upstream_fault("unreachable", f"the upstream server cannot be reached{through}") from None
        if connection.transport.is_closing():
            raise upstream_fault("unreachable", "the upstream closed the connection before it had answered")
        return connection

    async def _tunnel(self, connection: _Connection, tls: ssl.SSLContext) -> None:
        target = f"{self.url.host_subcomponent}:{self.url.port}"
        response = connection.send(
            f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{self._to_proxy}\r\n".encode(), b""
        )
        try:
            while not response.status:
                await response.wait(self._connect_seconds)
            if response.status != 200:
                raise upstream_fault("unreachable", f"the proxy answered {response.status} for the upstream")
            secured = await connection.loop.start_tls(
                connection.transport, connection, tls, server_hostname=self.url.raw_host
            )
        except BaseException:
            connection.drop()
            raise
        connection.connection_made(secured)  # type: ignore[arg-type]

    def keep(self, connection: _Connection) -> None:
        self._idle[connection] = connection.loop.time()
        self._tidying = self._tidying or connection.loop.call_later(KEEP_ALIVE_SECONDS, self._tidy)

    def forget(self, connection: _Connection) -> None:
        self._idle.pop(connection, None)

    def _tidy(self) -> None:
        self._tidying = None
        for connection, since in list(self._idle.items()):
            if (left := since + KEEP_ALIVE_SECONDS - connection.loop.time()) > 0:
                self._tidying = connection.loop.call_later(left + 0.1, self._tidy)
                return
            connection.drop()

    def close(self) -> None:
        """Closes the idle connections. Those in use are closed when they have been idle for a while."""
        for connection in list(self._idle):
            connection.drop()
