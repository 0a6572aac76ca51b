"""What replicas share, as records sealed to their keys, so that the database can neither read nor forge one.

A key is `<kind>/<person's digest>/...`, so that all that is kept about one person can be found.
"""

import asyncio
import hashlib
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Final, TypeVar

import msgspec
from cachetools import LRUCache

from gateway.inspection.sealing import Sealer
from infra.state import NOTICES, State, StateUnavailable
from schemas.clock import Clock

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT: Final = b"1."
MAX_CACHED: Final = 50_000
MAX_RACES: Final = 200
# A cached record is used for TRUST_SECONDS after the last look for notices, so a removal holds within that.
WATCH_SECONDS, TRUST_SECONDS = 2, 4.5
SWEEP_SECONDS: Final = 300

PERSONAL_KINDS: Final = (
    "connection",
    "link",
    "consent",
    "greeting",
    "approvals",
    "arguments",
    "seen",
    "allowed",
)


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def key_of(kind: str, person: str, *about: object) -> str:
    """With nothing that it is `about`, the prefix of all of a person's records of that kind."""
    return f"{kind}/{digest(person)}/{digest(*about) if about else ''}"


class Shared:
    """A record that no key of the `seal` ring opens counts as absent."""

    def __init__(self, state: State, sealer: Callable[[], Sealer], clock: Clock) -> None:
        self.state, self.clock, self._sealer = state, clock, sealer
        self._cache: LRUCache[str, Any] = LRUCache(MAX_CACHED)
        self._notices: dict[str, bytes] = {}
        self._generation = 0  # of the cache
        self._looked = self._swept = -math.inf
        self._used = False

    async def get(self, key: str, kind: type[T], unreadable: T | None = None) -> T | None:
        """`unreadable` stands for a record that cannot be opened, where its absence would allow more."""
        record = self._open(key, stored := await self.state.get(key), kind)
        return unreadable if stored and record is None else record

    async def get_all(self, keys: Sequence[str], kind: type[T]) -> dict[str, T]:
        return self._open_all(await self.state.get_all(keys), kind)

    async def scan(self, prefix: str, kind: type[T]) -> dict[str, T]:
        return self._open_all(await self.state.scan(prefix), kind) if self.state.exists else {}

    async def put(self, key: str, record: object, seconds: float = math.inf) -> None:
        await self.state.put(key, self._seal(key, record), seconds)

    async def add_all(self, keys: Iterable[str], record: object, seconds: float) -> None:
        """Stores the record under each key that is free."""
        await self.state.add_all({key: self._seal(key, record) for key in keys}, seconds)

    async def update(
        self,
        key: str,
        kind: type[T],
        change: Callable[[T | None], T | None],
        seconds: float = math.inf,
        *,
        notify: bool = False,
    ) -> tuple[T | None, T | None]:
        """Changes a record atomically, and gives it as it was and as it is. `change` may run several times.

        With `notify`, every replica drops its cached copy.
        """
        self._used = True
        for _ in range(MAX_RACES):
            old = self._open(key, stored := await self.state.get(key), kind)
            if (new := change(old)) == old:
                return old, new
            sealed = None if new is None else self._seal(key, new)
            if await self.state.swap(key, stored, sealed, seconds, "cache" if notify else ""):
                self._generation += 1
                self._cache.pop(key, None)
                return old, new
        raise StateUnavailable("the shared state is too busy")

    async def take(self, key: str, kind: type[T], *, notify: bool = False) -> T | None:
        """Removes a record. Of several racing callers, one gets it."""
        return (await self.update(key, kind, lambda _: None, notify=notify))[0]

    def cached(self, key: str) -> Any:
        """What `load` last gave, if that is still in force; otherwise None. It makes no query."""
        return self._cache.get(key) if self.clock.monotonic() < self._looked + TRUST_SECONDS else None

    async def load(self, key: str, kind: type[T]) -> T | None:
        if self.clock.monotonic() >= self._looked + TRUST_SECONDS:
            await self._look()
        generation, record = self._generation, await self.get(key, kind)
        self._cache.pop(key, None)
        if record is not None and generation == self._generation:
            self._cache[key] = record
        return record

    async def erase(self, person: str) -> None:
        for kind in PERSONAL_KINDS if self.state.exists else ():
            await self.state.clear(key_of(kind, person), "cache")

    async def watch(self) -> None:
        """Keeps the cache true and the table small. It is idle until the state has been used."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            with suppress(StateUnavailable):  # the calls that need it say so
                if self._cache:
                    await self._look()
                if self._used and self.clock.monotonic() > self._swept + SWEEP_SECONDS:
                    self._used, self._swept = False, self.clock.monotonic()
                    await self.state.sweep()

    async def _look(self) -> None:
        started, notices = self.clock.monotonic(), await self.state.scan(NOTICES)
        if notices != self._notices:
            self._notices, self._generation = notices, self._generation + 1
            self._cache.clear()
        self._looked = started

    def _seal(self, key: str, record: object) -> bytes:
        self._used = True
        return FORMAT + self._sealer().seal(msgspec.json.encode(record), "state", key).encode()

    def _open(self, key: str, stored: bytes | None, kind: type[T]) -> T | None:
        if stored is None:
            return None
        opened = self._sealer().open(stored.removeprefix(FORMAT).decode("latin-1"), "state", key)
        if opened is None:
            logger.warning("a record of the kind %s cannot be opened with the seal keys", key.split("/")[0])
        return None if opened is None else msgspec.json.decode(opened, type=kind)

    def _open_all(self, stored: dict[str, bytes], kind: type[T]) -> dict[str, T]:
        opened = {key: self._open(key, value, kind) for key, value in stored.items()}
        return {key: record for key, record in opened.items() if record is not None}
