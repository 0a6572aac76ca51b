"""Token buckets, and the policy's rate limits."""

import math
import time
from collections.abc import Sequence

from gateway.identity.principal import Principal
from gateway.refusal import Refusal
from schemas.bounded import Bounded
from schemas.config.policy import RateLimit

MAX_BUCKETS = 200_000


class Bucket:
    __slots__ = ("_burst", "_level", "_per_second", "_updated")

    def __init__(self, burst: float, per_second: float) -> None:
        self._burst = self._level = burst
        self._per_second = per_second
        self._updated = time.monotonic()

    def wait(self) -> float:
        """Seconds until one may be taken."""
        now = time.monotonic()
        self._level = min(self._burst, self._level + (now - self._updated) * self._per_second)
        self._updated = now
        return max(0.0, (1 - self._level) / self._per_second)

    def take(self) -> bool:
        if self.wait():
            return False
        self._level -= 1
        return True


class RateLimiter:
    """Outlives reloads, so that editing the policy refills no bucket."""

    def __init__(self) -> None:
        self._buckets: Bounded[tuple[object, ...], Bucket] = Bounded(MAX_BUCKETS)

    def admit(self, limits: Sequence[tuple[str, RateLimit]], principal: Principal, tool: str) -> None:
        """A refused call uses up none of its allowances."""
        parts = {"person": principal.owner, "agent": principal.agent, "tool": tool}
        buckets = []
        for key, limit in limits:
            name = (key, limit.calls, limit.seconds, *(parts[part] for part in limit.per))
            bucket = self._buckets.get(name) or Bucket(limit.calls, limit.calls / limit.seconds)
            buckets.append(self._buckets.put(name, bucket))
            if wait := math.ceil(bucket.wait()):
                reason = (
                    f"over the limit of {limit.calls} calls in {limit.seconds:g} s ({key}); wait {wait} s"
                )
                raise Refusal(
                    "rate.exceeded", reason, status=429, headers={"Retry-After": str(wait)}, key=key
                )
        for bucket in buckets:
            bucket.take()
