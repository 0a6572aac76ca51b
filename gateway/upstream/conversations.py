"""Opens conversations on first use, keeps them while they are used, and backs off from one that fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from gateway.refusal import Refusal, unavailable, upstream_fault
from gateway.upstream.conversation import Conversation
from gateway.upstream.credentials import Issued
from gateway.upstream.pieces import Rejected
from infra.state import StateUnavailable
from infra.tasks import in_background, once

MAX_CONVERSATIONS = 10_000  # of one route
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30
# A call sits out a pause of up to this length, and is refused during a longer one.
PATIENCE_SECONDS = 2
# A conversation that has lasted so long has not failed at starting.
STEADY_SECONDS = 10
TIDY_SECONDS = 1

_STOPPED = upstream_fault("unreachable", "the conversation with the upstream was closed")
_REVOKED = upstream_fault("cancelled", "the person's connection has ended", rule="connection.ended")

Begin = Callable[[], Awaitable[Conversation]]


async def _end_when_revoked(conversation: Conversation, stands: Callable[[], Awaitable[bool]]) -> None:
    """A child or a session would otherwise keep a person's key for as long as it is not idle."""
    while not conversation.ended:
        await asyncio.sleep(TIDY_SECONDS)
        with suppress(StateUnavailable):  # calls are refused meanwhile
            if not await stands():
                conversation.end(_REVOKED)


class Conversations:
    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._open: dict[Hashable, tuple[Conversation, float]] = {}  # and since when
        self._opening: dict[Hashable, asyncio.Task[Conversation | Refusal | Rejected]] = {}
        self._failures = LRUCache[Hashable, tuple[int, float]](MAX_CONVERSATIONS)  # in a row; the last
        self._tidying: asyncio.TimerHandle | None = None
        self._retired = False

    def current(self, key: Hashable) -> Conversation | None:
        conversation, since = self._open.get(key, (None, 0))
        if conversation and conversation.ended:
            del self._open[key]
            self._note_failure(key, early=time.monotonic() - since < STEADY_SECONDS)
            return None
        return conversation

    async def get(self, key: Hashable, begin: Begin, credential: Issued) -> Conversation:
        if conversation := self.current(key):
            return conversation
        outcome = await once(self._opening, key, partial(self._begin, key, begin, credential))
        if isinstance(outcome, Conversation):
            return outcome
        raise replace(outcome)

    async def _begin(
        self, key: Hashable, begin: Begin, credential: Issued
    ) -> Conversation | Refusal | Rejected:
        try:
            count, last = self._failures.get(key, (0, 0))
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(count - 1, 16), LONGEST_PAUSE_SECONDS) if count else 0
            if (wait := last + pause - time.monotonic()) > PATIENCE_SECONDS:
                return upstream_fault(
                    "unreachable", f"the upstream keeps failing, and is tried again in {wait:.0f} s"
                )
            if len(self._open) >= MAX_CONVERSATIONS:
                return unavailable(
                    "limit.conversations", f"this server has {MAX_CONVERSATIONS} sessions already"
                )
            await asyncio.sleep(max(0, wait))
            conversation = await begin()
        except (Refusal, Rejected) as failure:
            if isinstance(failure, Refusal) and not failure.rule.startswith("limit."):
                self._note_failure(key, early=True)
            return failure.with_traceback(None)
        self._open[key] = conversation, time.monotonic()
        if credential.stands:
            in_background(_end_when_revoked(conversation, credential.stands))
        self._tidying = self._tidying or asyncio.get_running_loop().call_later(TIDY_SECONDS, self._tidy)
        return conversation

    def _note_failure(self, key: Hashable, early: bool) -> None:
        self._failures[key] = (self._failures.get(key, (0, 0))[0] + 1 if early else 0, time.monotonic())

    def _tidy(self) -> None:
        oldest = time.monotonic() - self._idle_seconds
        for key in list(self._open):
            if not (conversation := self.current(key)):
                continue
            idle = not conversation.is_busy and conversation.used < oldest
            if idle or (self._retired and not conversation.has_calls):
                del self._open[key]
                conversation.end(_STOPPED)
        self._tidying = (
            asyncio.get_running_loop().call_later(TIDY_SECONDS, self._tidy) if self._open else None
        )

    def close(self) -> None:
        """Ends each conversation once its calls have."""
        self._retired = True
        if self._tidying:
            self._tidying.cancel()
        self._tidy()
