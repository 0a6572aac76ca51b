"""The shared state of several machines: one table in PostgreSQL."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import asyncpg

from infra.state import Statement, StateUnavailable, migration

MAX_CONNECTIONS = 4  # of each process
MIGRATION_LOCK = 0x637573746F6D73  # "customs"


class Postgres:
    def __init__(self, url: str) -> None:
        self._url, self._turns = url, asyncio.Semaphore(MAX_CONNECTIONS)
        # Not asyncpg's pool: when a wait is cancelled, that waits for a silent server to confirm it.
        self._idle: list[asyncpg.Connection] = []
        self._migrated = False

    async def run(self, *statements: Statement) -> Sequence[Any]:
        async with self._turns:
            self._idle = [connection for connection in self._idle if not connection.is_closed()]
            connection = None
            try:
                connection = self._idle.pop() if self._idle else await asyncpg.connect(self._url)
                if not self._migrated:
                    await self._migrate(connection)
                rows = await _run(connection, statements)
                self._idle.append(connection)
                connection = None
                return rows
            except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError, ValueError) as error:
                # A URL that cannot be parsed may be quoted, password and all.
                cause = "state.url cannot be read" if isinstance(error, ValueError) else error
                raise StateUnavailable(f"the shared state in PostgreSQL failed: {cause}") from None
            finally:
                if connection:
                    connection.terminate()

    async def close(self) -> None:
        while self._idle:
            with suppress(Exception):
                await self._idle.pop().close(timeout=1)

    async def _migrate(self, connection: asyncpg.Connection) -> None:
        async with connection.transaction():
            await connection.execute(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
            await connection.execute("CREATE TABLE IF NOT EXISTS customs_migrations (version INTEGER)")
            version = await connection.fetchval("SELECT coalesce(max(version), 0) FROM customs_migrations")
            for step in migration(version, text='TEXT COLLATE "C"', bytes="BYTEA"):
                await connection.execute(step)
        self._migrated = True


async def _run(connection: asyncpg.Connection, statements: Sequence[Statement]) -> Sequence[Any]:
    if len(statements) == 1:
        return await connection.fetch(*statements[0])
    async with connection.transaction():
        results = [await connection.fetch(*statement) for statement in statements]
    return results[0]
