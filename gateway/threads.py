"""Chooses the thread for work on a message, so that a call never queues behind a much larger one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

INLINE_BYTES = 128 * 1024
LARGE_BYTES = 4 * 1024 * 1024

# One thread each. Two that scan at once pass the interpreter back and forth at every finding.
_medium, _large = ThreadPoolExecutor(1, "inspect"), ThreadPoolExecutor(1, "inspect-large")
_deep = ThreadPoolExecutor(2, "inspect-deep")


async def run(size: int, work: Callable[..., T], *arguments: Any, deep: bool = False) -> T:
    """Runs work on a message of `size` bytes. `deep` work may use a neural model, and is slow at any size."""
    if size <= INLINE_BYTES and not deep:
        return work(*arguments)
    thread = _deep if deep else _medium if size <= LARGE_BYTES else _large
    return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
