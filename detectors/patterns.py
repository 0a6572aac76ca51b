"""Many patterns searched in one pass, by Hyperscan."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any, ClassVar, Protocol

import hyperscan

MIN_CACHED_PATTERNS = 50  # fewer compile in no time

# Is given a pattern's index, 0, where its match ends, 0, and the context. True stops the search.
OnMatch = Callable[[int, int, int, int, Any], object]


class Cache(Protocol):
    """Holds compiled patterns by their digest. For one that it lacks, it gives no bytes."""

    def get(self, digest: str) -> bytes: ...

    def put(self, digest: str, compiled: bytes) -> None: ...


class Patterns:
    """Safe to share between threads. A pattern whose index is in `once` reports only its first match."""

    cache: ClassVar[Cache | None] = None

    def __init__(self, patterns: Sequence[bytes], once: Collection[int]) -> None:
        indexes = list(range(len(patterns)))
        flags = [hyperscan.HS_FLAG_SINGLEMATCH * (index in once) for index in indexes]
        self._spare_scratch: list[hyperscan.Scratch] = []  # each running search needs one of its own
        digest = sha256(repr((patterns, flags)).encode()).hexdigest()
        cache = self.cache if len(patterns) >= MIN_CACHED_PATTERNS else None
        if cache and (compiled := cache.get(digest)):
            with suppress(hyperscan.error):  # it is damaged, or is for another version or processor
                self._database = hyperscan.loadb(compiled, hyperscan.HS_MODE_BLOCK)
                return
        self._database = hyperscan.Database()
        self._database.compile(list(patterns), ids=indexes, flags=flags)
        if cache:
            cache.put(digest, hyperscan.dumpb(self._database))

    def search(self, text: bytes, on_match: OnMatch, context: Any) -> bool:
        """Reports the matches in the order in which they end. False if `on_match` stopped it."""
        try:
            scratch = self._spare_scratch.pop()
        except IndexError:
            scratch = hyperscan.Scratch(self._database)
        try:
            self._database.scan(text, on_match, 0, context, scratch)  # type: ignore[arg-type]
        except hyperscan.ScanTerminated:
            return False
        finally:
            self._spare_scratch.append(scratch)
        return True


@lru_cache
def _compiled(patterns: tuple[bytes, ...]) -> Patterns:
    return Patterns(patterns, once=range(len(patterns)))


def occurring(text: bytes, *patterns: bytes) -> tuple[bytes, ...]:
    """Those of the patterns that match somewhere in the text. Python's own `in` takes ten times as long."""
    found: list[int] = []
    _compiled(patterns).search(text, _note, found)
    return tuple([patterns[index] for index in sorted(found)]) if found else ()


def _note(index: int, _start: int, _end: int, _flags: int, found: list[int]) -> None:
    found.append(index)
