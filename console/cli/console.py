import asyncio
from pathlib import Path

import click

from console.cli.options import config_option
from console.supervisor import Supervisor
from console.web.app import serving
from console.web.sessions import Sessions, invitation
from infra.config_file import load_config
from infra.logs import configure_logging
from schemas.config import Config, HostPort
from schemas.errors import ConfigError


@click.command("console")
@config_option
@click.option("--listen", metavar="HOST:PORT", help="Serve here instead of at admin_listen.")
@click.option("--link", is_flag=True, help="Only print a new one-time link, for a console that is running.")
def command(config_path: Path, listen: str | None, link: bool) -> None:
    """Run the console alone, with /healthz, /readyz and /metrics.

    \b
    Examples:
      customs console --listen 127.0.0.1:8082
      customs console --link
    """
    config = load_config(config_path)
    if listen:
        try:
            HostPort.parse(listen)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--listen") from None
        config = config.model_copy(update={"admin_listen": listen})
    if not link:
        configure_logging()
        asyncio.run(_run(config))
    elif config.console.oidc:
        raise ConfigError("console.oidc is set, so everyone signs in through the identity provider")
    else:
        click.echo(Sessions(config).new_link())


async def _run(config: Config) -> None:
    async def problem() -> None:
        """Always ready: during an outage of the store, the console is where people read about it."""

    supervisor = Supervisor()
    async with serving(config, problem):
        click.echo(invitation(config))
        await supervisor.wait()
