import gc

import click

from console.cli.base import Installation, command
from console.cli.options import ADDRESS, keyword
from console.services.pattern_cache import reuse_patterns
from console.supervisor import Supervisor
from infra.logs import configure_logging
from processors.pipeline import NAMES

# More than a batch holds. Python's 700 has the collector walk each batch again and again.
YOUNG_OBJECTS = 100_000


@command()
@click.option("--health-listen", type=ADDRESS, help="Serve /healthz and /metrics.")
@keyword("--stage", "stages", among=NAMES, multiple=True, help="With Kafka, run only this stage. Repeatable.")
async def processors(here: Installation, health_listen: str | None, stages: tuple[str, ...]) -> None:
    """Chain, store and classify events, and raise alerts, until signalled.

    With Kafka these are Faust workers, and any number may run. Without, one process tails the journal.
    It reloads the configuration when the file changes, and on SIGHUP.

    $ customs processors
    $ customs processors --health-listen 127.0.0.1:8082
    $ customs processors --stage deep
    """
    from processors.service import serve

    configure_logging()
    reuse_patterns(serving=True)
    gc.set_threshold(YOUNG_OBJECTS)
    await serve(here.path, here.config, Supervisor().signalled, stages or NAMES, health_listen)
