"""Small pieces shared by HTTP clients and servers."""

import asyncio
import errno
import resource
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web
from yarl import URL

from schemas.config import HostPort
from schemas.errors import CustomsError

# A process that has just been stopped or killed may hold its port for a moment.
PORT_WAIT_SECONDS = 5
BACKLOG = 4096
MAX_FILES = 65536


class Problem(Exception):
    """Becomes an error page."""

    def __init__(self, status: int, title: str, detail: str = "") -> None:
        super().__init__(title)
        self.status, self.title, self.detail = status, title, detail


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


@asynccontextmanager
async def listening(
    runner: web.BaseRunner, address: str, tls: ssl.SSLContext | None = None, *, share_port: bool = False
) -> AsyncIterator[None]:
    host, port = HostPort.parse(address)
    deadline = time.monotonic() + PORT_WAIT_SECONDS
    await runner.setup()
    try:
        while True:
            site = web.TCPSite(runner, host, port, ssl_context=tls, backlog=BACKLOG, reuse_port=share_port)
            try:
                await site.start()
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    cause = (
                        "another program is using it" if error.errno == errno.EADDRINUSE else error.strerror
                    )
                    raise CustomsError(f"cannot listen on {address}: {cause}") from None
                await site.stop()
                await asyncio.sleep(0.1)
        yield
    finally:
        await runner.cleanup()


def raise_file_limit() -> None:
    """Each open call holds two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, MAX_FILES if hard < 0 else hard), hard))


def same_origin(first: URL, second: URL) -> bool:
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


async def read_at_most(stream: aiohttp.StreamReader, limit: int) -> bytes | None:
    """The whole stream, decompressed, or None as soon as it passes the limit."""
    if stream.is_eof() and stream.total_bytes <= limit:
        return stream.read_nowait()
    chunks, size = [], 0
    while not stream.at_eof():
        chunks.append(await stream.readany())
        size += len(chunks[-1])
        if size > limit:
            return None
    return b"".join(chunks)


def proxy_for(url: URL) -> URL | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` choose for a URL, in either letter case."""
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or urllib.request.proxy_bypass_environment(f"{url.host}:{url.port}", proxies):  # type: ignore[attr-defined]
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")
