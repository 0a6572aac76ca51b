"""Starts the parts of Customs as processes, and answers for them on the admin port."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from console.supervisor import Supervisor
from console.web.probes import Probe
from infra.config_file import load_config
from infra.http import listening
from schemas.config import Config
from schemas.errors import CustomsError

PROBE_SECONDS = 2


def spare_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@asynccontextmanager
async def gateway_workers(path: Path, config: Config, supervisor: Supervisor) -> AsyncIterator[Probe]:
    """Runs the gateway's workers, and gives a probe that asks each whether it is ready."""
    if config.workers > 1:
        # Workers share their port, and would share it just as readily with another stack's.
        async with listening(web.AppRunner(web.Application()), config.listen):
            pass
    addresses = [spare_address() for _ in range(config.workers)]

    async def ask(address: str) -> str | None:
        try:
            async with http.get(f"http://{address}/readyz") as response:
                return None if response.ok else (await response.text()).strip()
        except (aiohttp.ClientError, TimeoutError):
            return "a gateway worker is starting, or does not answer"

    async def problem() -> str | None:
        return next(filter(None, await asyncio.gather(*map(ask, addresses))), None)

    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PROBE_SECONDS)) as http,
        supervisor.running(*(("gateway", "-c", str(path), "--worker", address) for address in addresses)),
    ):
        try:
            yield problem
        finally:
            with suppress(CustomsError):  # the workers have followed the file
                config = load_config(path)
            supervisor.stop_seconds += config.limits.drain_seconds


@asynccontextmanager
async def whole_stack(path: Path, config: Config, supervisor: Supervisor) -> AsyncIterator[str]:
    """Runs the processors, the gateway and the console, and gives the console's invitation to sign in."""
    # The gateway stops first, so that the processors can chain its last events.
    async with (
        supervisor.running(("processors", "-c", str(path)), restart=True),
        gateway_workers(path, config, supervisor) as problem,
    ):
        from console.web.app import serving  # loads while the children start

        async with serving(path, config, config.admin_listen, problem) as invitation:
            yield invitation
