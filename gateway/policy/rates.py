"""Token buckets, and the policy's rate limits."""

import math
import time
from collections.abc import Sequence

from cachetools import LRUCache

from gateway.identity.principal import Principal
from gateway.refusal import Refusal
from schemas.clock import Clock
from schemas.config.policy import RateLimit

MAX_BUCKETS = 200_000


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


class RateLimiter:
    """Counts calls against their limits. It outlives reloads, so that an edit refills no bucket."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._buckets: LRUCache[tuple[object, ...], Bucket] = LRUCache(MAX_BUCKETS)

    def admit(self, limits: Sequence[tuple[str, RateLimit]], principal: Principal, tool: str) -> None:
        """Takes one call from each allowance, or raises and takes none."""
        parts = {"person": principal.owner, "agent": principal.agent, "tool": tool}
        buckets = []
        for key, limit in limits:
            name = (key, limit.calls, limit.seconds, *(parts[part] for part in limit.per))
            if name not in self._buckets:
                self._buckets[name] = Bucket(limit.calls, limit.calls / limit.seconds, self._clock)
            buckets.append(self._buckets[name])
            if wait := math.ceil(buckets[-1].wait()):
                reason = (
                    f"over the limit of {limit.calls} calls in {limit.seconds:g} s ({key}); wait {wait} s"
                )
                raise Refusal(
                    "rate.exceeded", reason, status=429, headers={"Retry-After": str(wait)}, key=key
                )
        for bucket in buckets:
            bucket.take()
