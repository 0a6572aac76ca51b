"""Shares out a worker's memory and its open calls, so that no one person or server can take them all."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from gateway.refusal import over_limit
from schemas.config.limits import Limits

T = TypeVar("T")

# A message of up to the first size is not counted. One of up to the second waits only for its own person.
FREE_BYTES = 64 * 1024
MODEST_BYTES = 1024 * 1024
# An account may be overdrawn only while whole messages take no more than this much of its limit.
WHOLE_SHARE = 0.75


class _Account:
    """The bytes that some calls hold together.

    Past its limit, one message at a time may overdraw it until that message is whole, and the others wait.
    Otherwise calls that each hold part of a message could all wait for each other.
    """

    def __init__(self) -> None:
        self.reading = 0
        self.requests = 0  # whole, and kept until their servers answer
        self.results = 0  # whole, and kept until their callers have read them
        self.overdrawn_by: Hold | None = None

    @property
    def used(self) -> int:
        return self.reading + self.requests + self.results


class Budget:
    """The messages in flight. One person may hold a quarter of `limits.buffer_bytes`, and one route half."""

    def __init__(self) -> None:
        self.accounts: dict[str, _Account] = {}
        self.freed = asyncio.Event()

    def wake(self) -> None:
        self.freed.set()
        self.freed.clear()

    @property
    def used(self) -> int:
        return self.accounts[""].used if "" in self.accounts else 0


class Hold:
    """One call's part of the budget. It must be closed."""

    __slots__ = ("_budget", "_reading", "_request", "_result", "limits", "person", "route")

    def __init__(self, budget: Budget, limits: Limits, person: str = "", route: str = "") -> None:
        self._budget, self.limits = budget, limits
        self.person, self.route = person, route  # set before anything is held
        self._reading = self._request = self._result = 0

    def another(self, route: str = "") -> "Hold":
        """An empty hold of the same person's."""
        return Hold(self._budget, self.limits, self.person, route or self.route)

    async def cover(self, size: int, *, request: bool = False) -> None:
        """Counts the message that is being read at its size so far, and waits until there is room for it."""
        if size <= FREE_BYTES:
            return
        self._charge(size, self._request, 0)
        await asyncio.sleep(0)  # a message that arrives fast must not keep the event loop to itself
        if self._may_go_on(request):
            return
        try:
            async with asyncio.timeout(self.limits.body_seconds):
                while not self._may_go_on(request):
                    await self._budget.freed.wait()
        except TimeoutError:
            raise over_limit("buffer_bytes", self.limits.buffer_bytes, "the traffic in flight", 503) from None

    def keep_request(self) -> None:
        """What was being read is the whole request, which stays until the call ends."""
        self._charge(0, self._reading, 0)

    def keep_result(self) -> None:
        """What was being read is a whole message of the server's, which stays until `settle`."""
        if self._reading or self._result:
            self._charge(0, self._request, self._reading)

    def settle(self) -> None:
        self._charge(0, self._request, 0)

    def close(self) -> None:
        self._charge(0, 0, 0)

    def _shares(self) -> list[tuple[str, int]]:
        """Each account's name and limit, from the narrowest to the widest."""
        limit = self.limits.buffer_bytes
        return [(f"person {self.person}", limit // 4), (f"route {self.route}", limit // 2), ("", limit)]

    def _charge(self, reading: int, request: int, result: int) -> None:
        if (reading, request, result) == (self._reading, self._request, self._result):
            return
        accounts = self._budget.accounts
        for name, _ in self._shares():
            account = accounts.setdefault(name, _Account())
            account.reading += reading - self._reading
            account.requests += request - self._request
            account.results += result - self._result
            if not account.used:
                del accounts[name]
        self._reading, self._request, self._result = reading, request, result
        if not reading:
            self._stop_overdrawing()
            self._budget.wake()

    def _stop_overdrawing(self) -> None:
        for name, _ in self._shares():
            if (account := self._budget.accounts.get(name)) and account.overdrawn_by is self:
                account.overdrawn_by = None
                self._budget.wake()

    def _may_go_on(self, request: bool) -> bool:
        shares = [(self._budget.accounts[name], limit) for name, limit in self._shares()]
        # A call that overdraws an account waits only for wider ones, so no two calls wait for each other.
        first = max((n for n, (account, _) in enumerate(shares) if account.overdrawn_by is self), default=0)
        for account, limit in shares[first : 1 if self._reading <= MODEST_BYTES else None]:
            if account.used > limit and account.overdrawn_by is not self:
                # A result never waits for a request, since requests wait for results.
                if account.results + (account.requests if request else 0) > limit * WHOLE_SHARE:
                    self._stop_overdrawing()
                    return False
                if account.overdrawn_by:
                    return False
                account.overdrawn_by = self
        return True


class OpenCalls(Generic[T]):
    """The calls in progress. The last tenth of `limits.open_calls` is closed to whoever holds over half."""

    def __init__(self) -> None:
        self._people: dict[T, str] = {}
        self._counts: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._people)

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._people))

    def add(self, call: T, person: str, limit: int) -> None:
        others = len(self._people)
        if others >= limit or (others >= limit * 0.9 and self._counts[person] > limit / 2):
            raise over_limit("open_calls", limit, "the count of calls in progress", 503)
        self._people[call] = person
        self._counts[person] += 1

    def discard(self, call: T) -> None:
        with suppress(KeyError):
            person = self._people.pop(call)
            self._counts[person] -= 1
            if not self._counts[person]:
                del self._counts[person]
