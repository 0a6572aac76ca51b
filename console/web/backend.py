"""What the console's pages read and act on. Each is opened on first use, so none can delay the probes."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cached_property
from typing import Final

from aiohttp import web

from console.services.async_store import AsyncStore
from console.services.review import Review, reviewing
from console.web.sessions import Sessions
from infra.store import open_store
from schemas.config import Config

# How long a page that works without the store waits for it.
OPTIONAL_SECONDS: Final = 3


class Backend:
    def __init__(self, config: Config, address: str) -> None:
        self.config, self.sessions, self._address = config, Sessions(config, address), address
        # One decision at a time, so that the second of a double click sees what the first one did.
        self.deciding, self.triaging = asyncio.Lock(), asyncio.Lock()
        self._opened = AsyncExitStack()
        self._opening = asyncio.Lock()
        self._review: Review | None = None

    async def reload(self, config: Config) -> None:
        self.config, self.sessions = config, Sessions(config, self._address)

    async def aclose(self) -> None:
        await self._opened.aclose()

    @cached_property
    def store(self) -> AsyncStore:
        return AsyncStore(self._opened.enter_context(open_store(self.config)))

    async def review(self) -> Review:
        async with self._opening:
            self._review = self._review or await self._opened.enter_async_context(reviewing(self.config))
        if self._review.config is not self.config:
            self._review = replace(self._review, config=self.config)
        return self._review


BACKEND: Final = web.AppKey("backend", Backend)
