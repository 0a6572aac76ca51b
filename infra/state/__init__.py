"""Shared state: values by key, with compare-and-set and expiry. A log gives no atomic update, and this does.

The SQL is written once. A driver runs it on SQLite, for one machine, or on PostgreSQL, for several.
"""

import asyncio
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Final, Protocol

from schemas.clock import Clock
from schemas.config import Config
from schemas.errors import CustomsError

TIMEOUT_SECONDS: Final = 5
ROWS_PER_STATEMENT: Final = 400
NOTICES: Final = "notice/"

# Each takes the schema from the version before it to its own. A released one is never edited.
MIGRATIONS: Final = (
    (
        "CREATE TABLE customs_state (key {text} PRIMARY KEY, value {bytes} NOT NULL, expires FLOAT NOT NULL)",
        "CREATE INDEX customs_state_expires ON customs_state (expires)",
    ),
)

_INSERT = "INSERT INTO customs_state VALUES {rows} ON CONFLICT (key) DO UPDATE SET "
_INSERT += "value = excluded.value, expires = excluded.expires"
_PUT = _INSERT.format(rows="($1, $2, $3)")
_UNDER = "key >= $1 AND key < $2"

Statement = tuple[Any, ...]  # the SQL, then its parameters


class StateUnavailable(CustomsError):
    """The shared state cannot be reached. A write that ends so may or may not have happened."""


class Driver(Protocol):
    async def run(self, *statements: Statement) -> Sequence[Any]:
        """Runs them as one transaction, and gives the first one's rows. The first use migrates."""

    async def close(self) -> None: ...


def migration(version: int, **types: str) -> list[str]:
    """The statements that bring the schema from this version to the newest."""
    if version > len(MIGRATIONS):
        raise StateUnavailable(f"the shared state has format {version}, which is newer than this program")
    steps = [sql.format(**types) for step in MIGRATIONS[version:] for sql in step]
    return [*steps, f"INSERT INTO customs_migrations VALUES ({len(MIGRATIONS)})"] if steps else []


class State:
    """Nothing is loaded, opened or created until the first use. Every method may raise `StateUnavailable`."""

    def __init__(self, config: Config, clock: Clock = time) -> None:
        self._config, self._clock = config, clock
        self._driver: Driver | None = None

    @property
    def exists(self) -> bool:
        """False if nothing can have been stored yet, so that a reader need not create the file."""
        return bool(self._config.state) or (self._config.data_dir / "state.db").exists()

    async def get(self, key: str) -> bytes | None:
        return (await self.get_all([key])).get(key)

    async def get_all(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of those that exist."""
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), ROWS_PER_STATEMENT):
            some = keys[start : start + ROWS_PER_STATEMENT]
            places = ", ".join(f"${n + 2}" for n in range(len(some)))
            query = f"SELECT key, value FROM customs_state WHERE expires > $1 AND key IN ({places})"
            found.update(await self._run((query, self._clock.time(), *some)))
        return found

    async def scan(self, prefix: str) -> dict[str, bytes]:
        query = f"SELECT key, value FROM customs_state WHERE {_UNDER} AND expires > $3 ORDER BY key"
        return dict(await self._run((query, *_bounds(prefix), self._clock.time())))

    async def put(self, key: str, value: bytes, seconds: float = math.inf) -> None:
        await self._run((_PUT, key, value, self._clock.time() + seconds))

    async def add_all(self, values: Mapping[str, bytes], seconds: float = math.inf) -> int:
        """Stores each value whose key is free, and says how many that was."""
        now, added, items = self._clock.time(), 0, sorted(values.items())  # one order, so no deadlock
        for start in range(0, len(items), ROWS_PER_STATEMENT):
            some = items[start : start + ROWS_PER_STATEMENT]
            rows = ", ".join(f"(${2 * n + 3}, ${2 * n + 4}, $2)" for n in range(len(some)))
            sql = f"{_INSERT.format(rows=rows)} WHERE customs_state.expires <= $1 RETURNING key"
            added += len(await self._run((sql, now, now + seconds, *(part for it in some for part in it))))
        return added

    async def swap(
        self, key: str, old: bytes | None, new: bytes | None, seconds: float = math.inf, notice: str = ""
    ) -> bool:
        """Replaces `old` with `new` if that is what the key holds. None stands for no value.

        In the same transaction, a `notice` gives its key under `NOTICES` a new value, for caches to watch.
        """
        now, same = self._clock.time(), "WHERE key = $1 AND value = $2 AND expires > $3 RETURNING key"
        if old is None:
            return await self.add_all({key: new}, seconds) == 1 if new else await self.get(key) is None
        change: Statement = (f"DELETE FROM customs_state {same}", key, old, now)
        if new is not None:
            update = f"UPDATE customs_state SET value = $4, expires = $5 {same}"
            change = (update, key, old, now, new, now + seconds)
        return bool(await self._run(change, *_noticed(notice)))

    async def clear(self, prefix: str, notice: str = "") -> None:
        await self._run((f"DELETE FROM customs_state WHERE {_UNDER}", *_bounds(prefix)), *_noticed(notice))

    async def sweep(self) -> None:
        """Frees the space of what has expired."""
        await self._run(("DELETE FROM customs_state WHERE expires <= $1", self._clock.time()))

    async def aclose(self) -> None:
        if self._driver:
            await self._driver.close()

    async def _run(self, *statements: Statement) -> Sequence[Any]:
        self._driver = self._driver or _driver(self._config)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._driver.run(*statements)
        except TimeoutError:
            raise StateUnavailable(f"the shared state did not answer in {TIMEOUT_SECONDS} s") from None


def _driver(config: Config) -> Driver:
    if config.state:
        from infra.state.postgres import Postgres

        return Postgres(config.state.url.get_secret_value())
    from infra.state.sqlite import Sqlite

    return Sqlite(config.data_dir / "state.db")


def _bounds(prefix: str) -> tuple[str, str]:
    return prefix, prefix + "\x7f"  # keys are ASCII


def _noticed(notice: str) -> list[Statement]:
    return [(_PUT, NOTICES + notice, os.urandom(8), math.inf)] if notice else []
