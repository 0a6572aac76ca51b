"""Runs work on large messages beside the event loop, and gives each person a fair share of the threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

INLINE_BYTES = 64 * 1024
MEDIUM_BYTES = 1024 * 1024
LARGE_BYTES = 8 * 1024 * 1024

# One thread for each size, so that a call never queues behind a much larger one. Two that scan at once would
# only pass the interpreter back and forth.
_medium, _large, _huge = (ThreadPoolExecutor(1, f"inspect-{size}") for size in ("medium", "large", "huge"))
_deep = ThreadPoolExecutor(2, "inspect-deep")
_turns: WeakValueDictionary[tuple[ThreadPoolExecutor, str], asyncio.Lock] = WeakValueDictionary()


async def run(person: str, size: int, work: Callable[..., T], *arguments: Any, deep: bool = False) -> T:
    """Runs work on a message of `size` bytes. `deep` work may use a neural model, and is slow at any size."""
    if size <= INLINE_BYTES and not deep:
        return work(*arguments)
    thread = _deep if deep else _medium if size <= MEDIUM_BYTES else _large if size <= LARGE_BYTES else _huge
    # A person has one place in the thread's queue at a time, so people take turns.
    async with _turns.setdefault((thread, person), asyncio.Lock()):
        return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
