"""`customs up`, `customs gateway` and `customs console`. Each imports only the part that it runs."""

import logging
from contextlib import AsyncExitStack

import click
from aiohttp import web

from console.cli.base import Installation, command
from console.cli.options import ADDRESS
from console.services.pattern_cache import reuse_patterns
from console.stack import gateway_workers, whole_stack
from console.supervisor import Supervisor
from console.web.probes import add_probes
from infra.http import listening
from infra.logs import configure_logging
from schemas.errors import ConfigError

logger = logging.getLogger(__name__)


@command()
async def up(here: Installation) -> None:
    """Run the gateway, the processors and the console, until Ctrl-C or SIGTERM.

    $ customs up -c customs.yaml
    """
    configure_logging()
    reuse_patterns(serving=True)
    supervisor = Supervisor()
    async with whole_stack(here.path, here.config, supervisor) as invitation:
        click.echo(invitation)
        await supervisor.wait()


@command()
@click.option("--worker", hidden=True, help="Be one worker, and serve the probes at this address.")
async def gateway(here: Installation, worker: str | None) -> None:
    """Run the gateway alone, with /healthz, /readyz and /metrics at the admin address.

    It reloads the configuration when the file changes, and on SIGHUP.

    $ customs gateway -c /etc/customs/customs.yaml
    """
    from gateway.app import running, tune_process

    configure_logging()
    reuse_patterns(serving=True)
    path, config, supervisor = here.path, here.config, Supervisor()
    async with AsyncExitStack() as stack:
        if config.workers > 1 and not worker:
            problem = await stack.enter_async_context(gateway_workers(path, config, supervisor))
        else:
            served = await stack.enter_async_context(running(path, config, share_port=config.workers > 1))
            logger.info("serving %s", ", ".join(map(config.resource_uri, config.doors)) or "no routes")
            tune_process()

            async def problem() -> str | None:
                return served.problem

        runner = web.AppRunner(add_probes(web.Application(), config, problem), access_log=None)
        async with listening(runner, worker or config.admin_listen):
            await supervisor.wait()


@command()
@click.option("--listen", type=ADDRESS, help="Serve here instead of at admin_listen.")
@click.option("--link", is_flag=True, help="Only print a new one-time link, for a console that is running.")
async def console(here: Installation, listen: str | None, link: bool) -> None:
    """Run the console alone, with /healthz, /readyz and /metrics.

    $ customs console --listen 127.0.0.1:8082
    $ customs console --link
    """
    from console.web.app import serving
    from console.web.sessions import Sessions

    async def problem() -> None:
        """Always ready: during an outage of the store, the console is where people read about it."""

    if not link:
        configure_logging()
        reuse_patterns(serving=True)
        supervisor = Supervisor()
        async with serving(here.path, here.config, listen or here.config.admin_listen, problem) as invitation:
            click.echo(invitation)
            await supervisor.wait()
    elif here.config.console.oidc:
        raise ConfigError("console.oidc is set, so everyone signs in through the identity provider")
    else:
        click.echo(Sessions(here.config, listen).new_link())
