"""What a server lists at present, as far as this process knows."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from gateway.catalogue.definitions import Definition
from gateway.policy.rates import Bucket
from gateway.protocol.mirrors import Declared
from gateway.refusal import UpstreamFault
from schemas.clock import Clock

# Refreshes that callers can cause, by naming an unknown tool or sending a header that does not fit.
REFRESH_BURST, REFRESHES_PER_SECOND = 5, 1
RETRY_SECONDS = 2
ABSENT_SECONDS = 30
MAX_TOOLS = 50_000

Fetch = Callable[[], Awaitable[dict[str, Definition]]]


class ToolList:
    """Filled by the lists that pass through, and fetched only when a call needs what they have not shown."""

    def __init__(self, clock: Clock) -> None:
        # For each tool, all that a call needs of its present definition.
        self.headers: dict[str, Declared] = {}
        self.fault = ""  # why the last fetch failed
        self.stale = False
        self._clock = clock
        self._absent: set[int] = set()  # hashes, since a caller chooses how long these names are
        self._fetched = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self._allowance = Bucket(REFRESH_BURST, REFRESHES_PER_SECOND, clock)

    def learn(self, page: dict[str, Definition]) -> None:
        if len(self.headers) < MAX_TOOLS:
            self.headers |= {name: tool.headers for name, tool in page.items()}

    def lacks(self, tool: str) -> bool:
        """Whether a fetch could tell more about the tool."""
        if tool in self.headers and not self.stale:
            return False
        age = self._clock.monotonic() - self._fetched
        if self.fault:
            return age > RETRY_SECONDS
        return self.stale or hash(tool) not in self._absent or age > ABSENT_SECONDS

    async def refresh(self, fetch: Fetch, tool: str) -> None:
        """Concurrent calls share one fetch. A failure is kept in `fault`, and the last tools stay."""
        if self._fetching is None:
            if not self._allowance.take():
                return
            self._fetching = asyncio.create_task(self._fetch(fetch))
        await asyncio.shield(self._fetching)
        self._absent.add(hash(tool))

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            tools = await fetch()
            self.headers, self.fault, self.stale = {}, "", False
            self.learn(tools)
        except UpstreamFault as fault:
            self.fault = fault.reason
        finally:
            self._fetching = None
        self._fetched = self._clock.monotonic()
        if len(self._absent) > MAX_TOOLS:
            self._absent.clear()
