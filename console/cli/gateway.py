import logging
from contextlib import AsyncExitStack
from pathlib import Path

import click
import uvloop
from aiohttp import web

from console.cli.options import config_option
from console.stack import gateway_workers
from console.supervisor import Supervisor
from console.web.probes import add_probes
from gateway.app import running
from infra.config_file import load_config
from infra.http import listening
from infra.logs import configure_logging
from schemas.config import Config

logger = logging.getLogger(__name__)


@click.command("gateway")
@config_option
@click.option("--worker", hidden=True, help="Be one worker, and serve the probes at this address.")
def command(config_path: Path, worker: str | None) -> None:
    """Run the gateway alone, with /healthz, /readyz and /metrics at the admin address.

    It reloads the configuration when the file changes, and on SIGHUP.

    \b
    Example:
      customs gateway -c /etc/customs/customs.yaml
    """
    config = load_config(config_path)
    configure_logging()
    uvloop.run(_run(config_path, config, worker))


async def _run(path: Path, config: Config, worker: str | None) -> None:
    supervisor = Supervisor()
    async with AsyncExitStack() as stack:
        if config.workers > 1 and not worker:
            problem = await stack.enter_async_context(gateway_workers(path, config, supervisor))
        else:
            gateway = await stack.enter_async_context(running(path, config, share_port=config.workers > 1))
            logger.info("serving %s", ", ".join(map(config.resource_uri, config.routes)) or "no routes")

            async def problem() -> str | None:
                return gateway.problem

        runner = web.AppRunner(add_probes(web.Application(), config, problem), access_log=None)
        async with listening(runner, worker or config.admin_listen):
            await supervisor.wait()
