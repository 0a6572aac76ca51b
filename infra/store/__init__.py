"""The store: a ClickHouse server, or ClickHouse's engine embedded in the data directory."""

import contextlib
from collections.abc import Iterator

from infra.store.base import Columns, Parameters, QueryFailed, Row, Store, StoreUnavailable
from infra.store.embedded import Embedded
from schemas.config import Config

__all__ = ["Columns", "Parameters", "QueryFailed", "Row", "Store", "StoreUnavailable", "open_store"]


@contextlib.contextmanager
def open_store(config: Config, *, serve: bool = False) -> Iterator[Store]:
    """Connects and migrates on first use, so a server may be away at the start. May stay open for ever.

    The processors pass `serve`: they then hold the embedded engine, and lend it to other processes.
    """
    if config.clickhouse:
        from infra.store.driver import server

        with contextlib.closing(server(config.clickhouse)) as store:
            yield store
    else:
        with Embedded.open(config.data_dir / "store", serve) as embedded:
            yield embedded
