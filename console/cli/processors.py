import asyncio
import gc
import signal
from pathlib import Path

import click
import uvloop

from console.cli.options import config_option
from infra.config_file import load_config
from infra.logs import configure_logging
from processors.pipeline import NAMES
from schemas.config import Config, HostPort

# More than a batch holds. Python's 700 has the collector walk each batch again and again.
YOUNG_OBJECTS = 100_000


def _endpoint(_: click.Context, __: click.Parameter, address: str | None) -> str | None:
    try:
        return address if address and HostPort.parse(address) else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@config_option
@click.option("--health-listen", metavar="HOST:PORT", callback=_endpoint, help="Serve /healthz and /metrics.")
@click.option(
    "--stage",
    "stages",
    type=click.Choice(NAMES, case_sensitive=False),
    multiple=True,
    help="With Kafka, run only this stage. Repeatable.",
)
def command(config_path: Path, health_listen: str | None, stages: tuple[str, ...]) -> None:
    """Chain, store and classify events, and raise alerts, until signalled.

    With Kafka these are Faust workers, and any number may run. Without, one process tails the journal.

    \b
    Examples:
      customs processors
      customs processors --health-listen 127.0.0.1:8082
      customs processors --stage deep
    """
    config = load_config(config_path)
    configure_logging()
    gc.set_threshold(YOUNG_OBJECTS)
    uvloop.run(_run(config, stages or NAMES, health_listen))


async def _run(config: Config, stages: tuple[str, ...], health: str | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    from processors.service import serve

    await serve(config, stop, stages, health)
