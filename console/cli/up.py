import asyncio
from pathlib import Path

import click

from console.cli.options import config_option
from console.stack import whole_stack
from console.supervisor import Supervisor
from infra.config_file import load_config
from infra.logs import configure_logging
from schemas.config import Config


@click.command("up")
@config_option
def command(config_path: Path) -> None:
    """Run the gateway, the processors and the console, until Ctrl-C or SIGTERM.

    \b
    Example:
      customs up -c customs.yaml
    """
    config = load_config(config_path)
    configure_logging()
    asyncio.run(_run(config_path, config))


async def _run(path: Path, config: Config) -> None:
    supervisor = Supervisor()
    async with whole_stack(path, config, supervisor):
        await supervisor.wait()
