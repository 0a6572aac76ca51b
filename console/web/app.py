"""The console as a server: its pages, the probes and the metrics, on one port."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Final

from aiohttp import web

from console.web.backend import BACKEND, Backend
from console.web.gate import add_pages
from console.web.probes import Probe, add_probes
from infra.http import listening
from infra.reloading import reloading
from schemas.config import Config

MAX_FORM_BYTES: Final = 256 * 1024
MAX_HEADER_BYTES: Final = 32 * 1024  # each sign-in in progress has a cookie
STOP_SECONDS: Final = 1


@asynccontextmanager
async def serving(path: Path, config: Config, address: str, problem: Probe) -> AsyncIterator[str]:
    """Serves the probes, the metrics and the console, following the file. Gives the invitation to sign in."""
    app = add_probes(web.Application(client_max_size=MAX_FORM_BYTES), config, problem)
    app[BACKEND] = backend = Backend(config, address)
    add_pages(app)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=STOP_SECONDS, max_field_size=MAX_HEADER_BYTES
    )
    async with aclosing(backend), reloading(path, config, backend.reload), listening(runner, address):
        yield backend.sessions.invitation()
