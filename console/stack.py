"""Starts the parts of Customs as processes, and answers for them on the admin port."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import click
from aiohttp import web

from console.supervisor import Supervisor, child
from console.web.probes import Probe
from infra.http import listening
from infra.logs import QUIET
from schemas.config import Config

PROBE_SECONDS = 2


def spare_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@asynccontextmanager
async def gateway_workers(path: Path, config: Config, supervisor: Supervisor) -> AsyncIterator[Probe]:
    """Gives a probe that asks each worker whether it is ready."""
    if config.workers > 1:
        # Workers share their port, and would share it just as readily with another stack's.
        async with listening(web.AppRunner(web.Application()), config.listen):
            pass
    addresses = [spare_address() for _ in range(config.workers)]
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PROBE_SECONDS))
        )
        workers = [
            await stack.enter_async_context(child("gateway", "-c", path, "--worker", a)) for a in addresses
        ]
        supervisor.children += workers
        supervisor.pass_on_hangups(workers)

        async def ask(address: str) -> str | None:
            try:
                async with http.get(f"http://{address}/readyz") as response:
                    return None if response.ok else (await response.text()).strip()
            except (aiohttp.ClientError, TimeoutError):
                return "a gateway worker is starting, or does not answer"

        async def problem() -> str | None:
            return next(filter(None, await asyncio.gather(*map(ask, addresses))), None)

        try:
            yield problem
        finally:
            for worker in workers:  # all at once, instead of one after another
                if worker.returncode is None:
                    worker.terminate()


@asynccontextmanager
async def whole_stack(path: Path, config: Config, supervisor: Supervisor) -> AsyncIterator[Probe]:
    """The gateway stops first, so that the processors can chain its last events."""
    async with (
        child("processors", "-c", path) as processors,
        gateway_workers(path, config, supervisor) as problem,
    ):
        supervisor.children.append(processors)
        from console.web.app import serving  # loads while the children start
        from console.web.sessions import invitation

        async with serving(config, problem):
            if not os.environ.get(QUIET):  # the demo prints the link last
                click.echo(invitation(config))
            yield problem
