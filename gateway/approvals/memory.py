"""What is remembered for containment: which agents are marked, and which destinations are known."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Final

from cachetools import LRUCache
from msgspec import Struct, structs

from gateway.approvals.destinations import Destination
from gateway.approvals.holds import Holds
from gateway.identity.principal import Principal
from gateway.shared import WATCH_SECONDS, Shared, key_of
from infra.state import StateUnavailable

MAX_REMEMBERED: Final = 100_000
# A mark is stored for this much longer than it must last, so that most further reads need not renew it.
MARK_SLACK: Final = 1.1
# What an agent planted at a server stays there, so it is remembered for longer than what it read.
READ_SECONDS, SENT_SECONDS = 86400, 30 * 86400
REPEAT_SECONDS: Final = 600  # for which a process does not store the same value again

_READ, _SENT = "read", "sent"
_TOO_MUCH: Final = ""  # counts as sent when more was than can be remembered


class Mark(Struct, frozen=True):
    """The call in which an agent read untrusted content."""

    source: str  # its route and target
    call: str
    time: float
    until: float


class Allowed(Struct, frozen=True):
    """A destination that a person has allowed. Only a hint of it is kept beside its fingerprint."""

    issuer: str
    person: str
    hint: str
    time: float = 0


class Memory:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._marks: LRUCache[str, Mark] = LRUCache(MAX_REMEMBERED)  # those that this process stored
        self._marked: set[str] = set()  # by any process, a moment ago
        self._stored: LRUCache[str, float] = LRUCache(MAX_REMEMBERED)  # until when
        self._keys: LRUCache[tuple[str, str], str] = LRUCache(MAX_REMEMBERED)

    async def mark(self, principal: Principal, source: str, call: str, seconds: float) -> None:
        """Returns once every replica will find the mark."""
        key, now = self._key(principal), self._shared.clock.time()
        mark = Mark(source, call, now, now + seconds * MARK_SLACK)
        if (stored := self._marks.get(key)) and stored.until >= now + seconds:
            mark = structs.replace(mark, until=stored.until)
        else:
            await self._shared.put(key, mark, seconds * MARK_SLACK)
        self._marks[key] = mark

    async def mark_of(self, principal: Principal) -> Mark | None:
        own, now = self._marks.get(key := self._key(principal)), self._shared.clock.time()
        if own and own.until > now:
            return own
        # During a rotation, another replica may seal with a key that this one lacks.
        return await self._shared.get(key, Mark, unreadable=Mark("an unknown source", "", now, now))

    def seems_marked(self, principal: Principal) -> bool:
        """Makes no query, and so may miss a mark that another process made in the last two seconds."""
        if not (self._marks or self._marked):
            return False
        own = self._marks.get(key := self._key(principal))
        return key in self._marked or (own is not None and own.until > self._shared.clock.time())

    async def watch(self, is_needed: Callable[[], bool]) -> None:
        while True:
            with suppress(StateUnavailable):
                state = self._shared.state
                self._marked = set(await state.scan("mark/")) if is_needed() and state.exists else set()
            await asyncio.sleep(WATCH_SECONDS)

    async def note_read(self, holds: Holds, principal: Principal, values: Iterable[str]) -> None:
        """Makes values from a trusted source known, unless a marked agent sent them first."""
        with suppress(StateUnavailable):  # they then stay unknown
            await self._note(holds, principal, values, _READ, READ_SECONDS)

    async def note_sent(self, holds: Holds, principal: Principal, values: set[str] | None) -> None:
        """None stands for more than can be remembered, after which nothing that is read counts as known."""
        await self._note(holds, principal, [_TOO_MUCH] if values is None else values, _SENT, SENT_SECONDS)

    async def unknown(
        self, holds: Holds, principal: Principal, destinations: Sequence[Destination]
    ) -> list[Destination]:
        """Those that the person has not allowed, and that no trusted source gave."""

        def key(kind: str, text: str) -> str:
            return key_of(kind, principal.person) + holds.fingerprint(principal, text)

        texts = {text for it in destinations for text in (it.text, it.broadly)} | {_TOO_MUCH}
        seen = await self._shared.get_all([key("seen", text) for text in texts], str)
        seen = {} if key("seen", _TOO_MUCH) in seen else seen
        allowed = await self._shared.get_all([key("allowed", it.broadly) for it in destinations], Allowed)

        def is_known(it: Destination) -> bool:
            was_read = _READ in (seen.get(key("seen", it.text)), seen.get(key("seen", it.broadly)))
            return it.kind != "unreadable" and (was_read or key("allowed", it.broadly) in allowed)

        return [it for it in destinations if not is_known(it)]

    async def _note(
        self, holds: Holds, principal: Principal, values: Iterable[str], how: str, seconds: int
    ) -> None:
        """Whichever comes first, reading a value or sending it, stands."""
        prefix, now = key_of("seen", principal.person), self._shared.clock.time()
        keys = {prefix + holds.fingerprint(principal, value) for value in values}
        if new := [key for key in keys if self._stored.get(key + how, 0) < now]:
            await self._shared.add_all(new, how, seconds)
            self._stored.update((key + how, now + REPEAT_SECONDS) for key in new)

    def _key(self, principal: Principal) -> str:
        about = (principal.owner, principal.agent)
        if (key := self._keys.get(about)) is None:
            key = self._keys[about] = key_of("mark", principal.person, *about)
        return key
