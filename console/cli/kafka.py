from pathlib import Path

import click

from console.cli.options import pairs
from infra import local_kafka
from infra.logs import configure_logging


@click.command()
@click.option("-c", "--config", hidden=True, expose_value=False)  # taken like every command's, and unused
@click.option("--port", type=click.IntRange(1, 65535), default=9092, show_default=True, help="On 127.0.0.1.")
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".customs/kafka",
    show_default=True,
    help="Where the broker keeps its topics.",
)
@click.option("--set", "extra", multiple=True, metavar="NAME=VALUE", help="A broker property. Repeatable.")
def kafka(port: int, data_dir: Path, extra: tuple[str, ...]) -> None:
    """Run a one-node Apache Kafka on loopback, until signalled.

    It needs Java 17 or later and, the first time, Maven. With no replicas and no authentication, it is for
    trials and tests.

    \b
    Examples:
      customs kafka --port 9092 --data-dir kafka-data
      customs kafka --set log.retention.check.interval.ms=1000
    """
    configure_logging()
    local_kafka.run(port, data_dir, pairs(extra, "="))
