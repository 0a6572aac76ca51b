"""The event log: the journal when no service is configured, else Kafka with a journal as its spool."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from schemas.config import Config
from schemas.log import Log


@asynccontextmanager
async def open_log(config: Config) -> AsyncIterator[Log]:
    """Opens whatever the disk and Kafka are doing: see `Log.problem`. Leaving waits for pending writes."""
    if config.kafka:
        from infra.log.spooled import SpooledLog

        async with SpooledLog(config.kafka, config.data_dir / "spool") as spooled:
            yield spooled
    else:
        from infra.log.embedded import EmbeddedLog

        async with EmbeddedLog(config.data_dir / "journal") as embedded:
            yield embedded
