"""What a server's tools look like at present, as far as this replica knows."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from gateway.definitions import Definition
from gateway.rates import Bucket
from gateway.refusal import UpstreamFault

# Refreshes that callers can cause, by naming an unknown tool or sending a header that does not fit.
REFRESH_BURST, REFRESHES_PER_SECOND = 5, 1
RETRY_SECONDS = 2
ABSENT_SECONDS = 30
MAX_TOOLS = 50_000

Fetch = Callable[[], Awaitable[dict[str, Definition]]]


class Catalogue:
    """Filled by the lists that pass through, and fetched only when a call needs what they have not shown."""

    def __init__(self) -> None:
        self.tools: dict[str, Definition] = {}
        self.fault: UpstreamFault | None = None
        self._stale = False
        self._absent: set[str] = set()
        self._fetched = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self._allowance = Bucket(REFRESH_BURST, REFRESHES_PER_SECOND)

    def learn(self, page: dict[str, Definition]) -> None:
        if len(self.tools) < MAX_TOOLS:
            self.tools |= page

    def invalidate(self) -> None:
        self._stale = True

    def lacks(self, tool: str) -> bool:
        if tool in self.tools and not self._stale:
            return False
        age = time.monotonic() - self._fetched
        if self.fault:
            return age > RETRY_SECONDS
        return self._stale or tool not in self._absent or age > ABSENT_SECONDS

    async def refresh(self, fetch: Fetch, tool: str) -> None:
        """Concurrent calls share one fetch. A failure is kept in `fault`, and the last tools stay."""
        if self._fetching is None or self._fetching.done():
            if not self._allowance.take():
                return
            self._fetching = asyncio.create_task(self._fetch(fetch))
        await asyncio.shield(self._fetching)
        self._absent.add(tool)

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            self.tools, self.fault, self._stale = await fetch(), None, False
        except UpstreamFault as fault:
            self.fault = fault
        self._fetched = time.monotonic()
        if len(self._absent) > MAX_TOOLS:
            self._absent.clear()
