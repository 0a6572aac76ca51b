"""The shared state of one machine: a SQLite file that its processes share."""

import asyncio
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from infra.files import locked
from infra.state import TIMEOUT_SECONDS, Statement, StateUnavailable, migration


class Sqlite:
    def __init__(self, path: Path) -> None:
        self._path, self._thread = path, ThreadPoolExecutor(1, "state")
        self._database: sqlite3.Connection | None = None

    async def run(self, *statements: Statement) -> Sequence[Any]:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run, statements))
        except (sqlite3.Error, OSError) as error:
            raise StateUnavailable(f"the shared state in {self._path} failed: {error}") from None

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown(wait=False)

    def _run(self, statements: Sequence[Statement]) -> list[Any]:
        self._database = database = self._database or self._open()
        with database:
            rows = [database.execute(sql.replace("$", "?"), rest).fetchall() for sql, *rest in statements]
        return rows[0]

    def _open(self) -> sqlite3.Connection:
        # SQLite does not wait its turn to switch a new file to WAL, so processes take turns by a lock.
        with locked(self._path.parent):
            if not self._path.exists():  # closing a file that is in use would drop SQLite's locks on it
                self._path.touch(0o600)
            database = sqlite3.connect(self._path, TIMEOUT_SECONDS, isolation_level="IMMEDIATE")
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                "CREATE TABLE IF NOT EXISTS customs_migrations (version INTEGER)"
            )
            [(version,)] = database.execute("SELECT coalesce(max(version), 0) FROM customs_migrations")
            if steps := migration(version, text="TEXT", bytes="BLOB"):
                database.executescript(f"BEGIN IMMEDIATE; {'; '.join(steps)}; COMMIT")
        return database
