"""Token buckets, and the policy's rate limits."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from gateway.identity.principal import Principal
from gateway.refusal import Refusal
from gateway.shared import Shared, digest
from infra.state import StateUnavailable
from schemas.clock import Clock
from schemas.config.policy import RateLimit

_PLAIN_NAME_CHARACTERS = 128  # a caller chooses how long a name is, and each bucket keeps its own
MAX_BUCKETS = 200_000
# A process takes at most this part of what is left, so that the last calls are counted one by one.
LEASE_SHARE = 0.1
LEASE_SECONDS = 2


class Level(NamedTuple):
    calls: float
    since: float


class Bucket:
    """Allows a burst, and then so many a second."""

    __slots__ = ("_burst", "_clock", "_level", "_per_second", "_updated")

    def __init__(self, burst: float, per_second: float, clock: Clock = time) -> None:
        self._burst = self._level = burst
        self._per_second, self._clock = per_second, clock
        self._updated = clock.monotonic()

    def wait(self, amount: float = 1) -> float:
        """Seconds until so much may be taken."""
        now = self._clock.monotonic()
        self._level = min(self._burst, self._level + (now - self._updated) * self._per_second)
        self._updated = now
        return max(0.0, (amount - self._level) / self._per_second)

    def take(self, amount: float = 1) -> bool:
        if self.wait(amount):
            return False
        self._level -= amount
        return True


@dataclass(eq=False)
class Allowance:
    """One process's part of a bucket: the calls that it has taken out, and not yet spent."""

    key: str
    limit: RateLimit
    calls: int = 0
    next_lease: int = 1  # doubles while leases are used up, so a process holds no more than it has spent
    empty_until: float = 0  # when the bucket was last found to have a call again
    ask_again: float = 0
    level: Level | None = None  # the bucket itself, if no other process shares it
    leasing: asyncio.Lock = field(default_factory=asyncio.Lock)


class RateLimiter:
    """Counts calls against their limits. It outlives reloads, so that an edit refills no bucket.

    With `shared`, the buckets are in the shared state, and each process leases calls from them in batches.
    """

    def __init__(self, clock: Clock, shared: Shared | None = None) -> None:
        self._clock, self._shared = clock, shared
        self._allowances: LRUCache[tuple[object, ...], Allowance] = LRUCache(MAX_BUCKETS)
        self._leased: dict[Allowance, float] = {}  # and when

    async def admit(
        self, limits: Sequence[tuple[str, RateLimit]], principal: Principal, tool: str
    ) -> list[Allowance]:
        """Takes one call from each allowance, or raises and takes none."""
        tool = tool if len(tool) <= _PLAIN_NAME_CHARACTERS else digest(tool)
        parts = {"person": principal.owner, "agent": principal.agent, "tool": tool}
        allowances = {}
        for key, limit in limits:
            name = (key, limit.calls, limit.seconds, *(parts[part] for part in limit.per))
            if name not in self._allowances:
                self._allowances[name] = Allowance(f"rate/{digest(*name)}", limit)
            allowances[self._allowances[name]] = key
        while spent := next((each for each in allowances if not each.calls), None):
            async with spent.leasing:
                if not spent.calls and self._clock.time() >= spent.ask_again:
                    await self._lease(spent)
                if not spent.calls:
                    raise _exceeded(allowances[spent], spent.limit, spent.empty_until - self._clock.time())
        for allowance in allowances:
            allowance.calls -= 1
        return list(allowances)

    async def refund(self, allowances: Sequence[Allowance]) -> None:
        """Undoes `admit`, for a call that waits for a person and will be counted when it is repeated."""
        for allowance in allowances:
            with suppress(StateUnavailable):
                await self._draw(allowance, -1)
            allowance.ask_again = 0

    async def give_back(self) -> None:
        """For ever: returns the calls that this process has not used in time, for the others to use."""
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            due = self._clock.time() - LEASE_SECONDS
            for allowance in [each for each, since in self._leased.items() if since < due]:
                del self._leased[allowance]
                unused, allowance.calls = allowance.calls, 0
                if unused:
                    allowance.next_lease = max(1, allowance.next_lease // 2 - unused)
                    with suppress(StateUnavailable):
                        await self._draw(allowance, -unused)

    async def _lease(self, allowance: Allowance) -> None:
        taken, left = await self._draw(allowance, allowance.next_lease)
        allowance.calls, now, limit = taken, self._clock.time(), allowance.limit
        if not taken:
            allowance.empty_until = now + (1 - left) * limit.seconds / limit.calls
            allowance.ask_again = min(allowance.empty_until, now + LEASE_SECONDS / 4)
        elif self._shared:
            allowance.next_lease, self._leased[allowance] = 2 * taken, now

    async def _draw(self, allowance: Allowance, wanted: int) -> tuple[int, float]:
        """Takes up to so many calls from the bucket, or puts them back. Gives how many, and what is left."""
        limit, taken, left = allowance.limit, 0, 0.0

        def drawn(level: Level | None) -> Level | None:
            nonlocal taken, left
            now = self._clock.time()
            left, since = level or (limit.calls, now)
            left = min(limit.calls, left + max(0, now - since) * limit.calls / limit.seconds)
            taken = min(wanted, int(left), max(1, int(left * LEASE_SHARE)))
            return Level(left - taken, max(now, since)) if taken else level

        if self._shared:
            await self._shared.update(allowance.key, Level, drawn, limit.seconds)
        else:
            allowance.level = drawn(allowance.level)
        return taken, left


def _exceeded(key: str, limit: RateLimit, seconds: float) -> Refusal:
    wait = max(1, math.ceil(seconds))
    reason = f"over the limit of {limit.calls} calls in {limit.seconds:g} s ({key}); wait {wait} s"
    return Refusal("rate.exceeded", reason, status=429, headers={"Retry-After": str(wait)}, key=key)
