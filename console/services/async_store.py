"""The store, for coroutines."""

import asyncio
from collections.abc import Callable
from typing import Any, Final, TypeVar

from infra.store import Row, Store, StoreUnavailable
from infra.tasks import in_own_thread

T = TypeVar("T")

MAX_QUERIES: Final = 8
QUERY_SECONDS: Final = 60


class AsyncStore:
    """Runs a few queries at a time off the event loop, and gives up on a store that does not answer."""

    def __init__(self, store: Store) -> None:
        self._store, self._slots = store, asyncio.Semaphore(MAX_QUERIES)

    async def query(self, sql: str, **parameters: Any) -> list[Row]:
        return await self.ask(Store.query, sql, parameters)

    async def ask(self, question: Callable[..., T], *arguments: Any, seconds: float = QUERY_SECONDS) -> T:
        """Runs `question(store, *arguments)` off the event loop, and returns its answer."""
        loop = asyncio.get_running_loop()

        def work() -> T:
            try:
                return question(self._store, *arguments)
            finally:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(self._slots.release)

        try:
            async with asyncio.timeout(seconds):
                await self._slots.acquire()
                return await in_own_thread("console-query", work)
        except TimeoutError:
            raise StoreUnavailable(f"the store did not answer in {seconds} s") from None
