"""What the pages read and act on. Each is opened on first use, so none can delay or fail the probes."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, Final, TypeVar

from aiohttp import web

from console.services.review import Review, reviewing
from console.web.sessions import Sessions
from infra.store import Row, Store, StoreUnavailable, open_store
from schemas.config import Config

T = TypeVar("T")

MAX_QUERIES: Final = 8
QUERY_SECONDS: Final = 60


class Backend:
    def __init__(self, config: Config, address: str) -> None:
        self.config, self.sessions, self._address = config, Sessions(config, address), address
        self._opened = AsyncExitStack()
        self._opening = asyncio.Lock()
        self._slots = asyncio.Semaphore(MAX_QUERIES)
        self._store: Store | None = None
        self._review: Review | None = None

    async def reload(self, config: Config) -> None:
        self.config, self.sessions = config, Sessions(config, self._address)

    async def aclose(self) -> None:
        await self._opened.aclose()

    async def review(self) -> Review:
        async with self._opening:
            self._review = self._review or await self._opened.enter_async_context(reviewing(self.config))
        self._review.config = self.config
        return self._review

    async def query(self, sql: str, **parameters: Any) -> list[Row]:
        return await self.ask(Store.query, sql, parameters)

    async def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        """Runs `question(store, *arguments)` off the event loop, and returns its answer."""
        store = self._store = self._store or self._opened.enter_context(open_store(self.config))
        loop, answer = asyncio.get_running_loop(), Future[T]()

        def work() -> None:
            try:
                answer.set_result(question(store, *arguments))
            except Exception as error:
                answer.set_exception(error)
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._slots.release)

        try:
            async with asyncio.timeout(QUERY_SECONDS):
                await self._slots.acquire()
                answer.set_running_or_notify_cancel()
                # Not a pool, whose threads would keep the process alive while a silent server holds them.
                threading.Thread(target=work, name="console-query", daemon=True).start()
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            raise StoreUnavailable(f"the store did not answer in {QUERY_SECONDS} s") from None


BACKEND: Final = web.AppKey("backend", Backend)
