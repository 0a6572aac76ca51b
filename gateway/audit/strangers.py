"""Keeps a flood of requests with no valid token from filling the record."""

from collections import Counter

from gateway.audit.recorder import Recorder
from gateway.policy.rates import Bucket
from schemas.clock import Clock

# How many such refusals get a row each, for a whole replica. The rest are recorded as counts.
BURST, PER_SECOND = 100, 1


class Strangers:
    def __init__(self, workers: int, clock: Clock) -> None:
        self._rows = Bucket(BURST / workers, PER_SECOND / workers, clock)
        self._counts: Counter[tuple[str, str]] = Counter()

    def gets_a_row(self, route: str, rule: str) -> bool:
        """Whether this refusal may have a row of its own. If not, it has been counted."""
        if self._rows.take():
            return True
        self._counts[route, rule] += 1
        return False

    async def record_counts(self, recorder: Recorder) -> None:
        for (route, rule), count in list(self._counts.items()):
            await recorder.event(
                "refusals", {"route": route, "rule": rule, "decision": "block", "count": count}
            )
            self._counts -= Counter({(route, rule): count})
