"""The store, for coroutines."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, TypeVar

from infra.store import Row, Store, StoreUnavailable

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
        loop, answer = asyncio.get_running_loop(), Future[T]()

        def work() -> None:
            try:
                answer.set_result(question(self._store, *arguments))
            except Exception as error:
                answer.set_exception(error)
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._slots.release)

        try:
            async with asyncio.timeout(seconds):
                await self._slots.acquire()
                answer.set_running_or_notify_cancel()
                # Not a pool, whose threads would keep the process alive while a silent server holds them.
                threading.Thread(target=work, name="console-query", daemon=True).start()
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            raise StoreUnavailable(f"the store did not answer in {seconds} s") from None
