"""What the commands that read the store share."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from console.cli.options import Time
from infra.config_file import load_config
from infra.keys import Keys
from infra.log import open_log
from infra.logs import configure_logging
from infra.store import checkpoints
from schemas.chain import Checkpoint, Trust, public_keys
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Topic

KAFKA_SECONDS = 60
CHECKPOINTS_WEIGHED = 16


def time_range(function: Callable[..., Any]) -> Callable[..., Any]:
    until = click.option(
        "--until", type=Time(), help="Up to this time. A date means its first instant, in UTC."
    )
    since = click.option(
        "--since", type=Time(), help="From this time: an age (2h, 7d), a date or an ISO time."
    )
    return since(until(function))


def check_order(since: datetime | None, until: datetime | None) -> None:
    if since and until and since > until:
        raise click.UsageError("--since is later than --until")


def current_config(path: Path) -> Config:
    """Loads the configuration and, if the stack is stopped, stores what its journals still hold."""
    from processors.runners.embedded import catch_up

    configure_logging()
    config = load_config(path)
    catch_up(config)
    return config


def own_trust(config: Config) -> Trust:
    return Trust(public_keys(Keys(config).ring("checkpoint")))


def kept_checkpoints(config: Config, trust: Trust) -> list[Checkpoint]:
    """Each chain's newest checkpoint among those kept outside the store."""
    newest: dict[str, Checkpoint] = {}
    forged = 0

    def keep(signed: str) -> bool:
        nonlocal forged
        try:
            found = Checkpoint.open(signed, trust)
        except ValueError:
            forged += 1
            return False
        newest[found.chain] = max(newest.get(found.chain, found), found, key=lambda each: each.rank)
        return True

    async def read_topic() -> None:
        async with open_log(config) as log:
            async for entries in log.read(Topic.CHECKPOINTS):
                # Checking a signature is slow, and an earlier checkpoint says less than a later one.
                latest: dict[object, list[bytes]] = {}
                for entry in entries:
                    latest.setdefault(entry.key, []).append(entry.value)
                for values in latest.values():
                    authentic = filter(keep, (value.decode(errors="replace") for value in reversed(values)))
                    list(itertools.islice(authentic, CHECKPOINTS_WEIGHED))

    for signed in checkpoints.kept_on_disk(config):
        keep(signed)
    if config.kafka:
        try:
            asyncio.run(asyncio.wait_for(read_topic(), KAFKA_SECONDS))
        except (TimeoutError, CustomsError) as error:
            cause = str(error) or f"no answer in {KAFKA_SECONDS} s"
            click.echo(f"Not compared with the checkpoints kept in Kafka: {cause}", err=True)
    if forged:
        click.echo(f"Ignored {forged} kept checkpoints that no trusted key signed.", err=True)
    return list(newest.values())


@contextlib.contextmanager
def progress(verb: str) -> Iterator[Callable[[int], None]]:
    """Counts records on standard error: in place on a terminal, and otherwise a line for each million."""
    terminal, shown = sys.stderr.isatty(), 0

    def show(done: int) -> None:
        nonlocal shown
        if terminal or done // 1_000_000 > shown // 1_000_000:
            click.echo(
                f"\r{verb} {done:,} records" if terminal else f"{verb} {done:,} records",
                err=True,
                nl=not terminal,
            )
            shown = done

    try:
        yield show
    finally:
        if terminal:
            click.echo("\r\x1b[K", err=True, nl=False)
