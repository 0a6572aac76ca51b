"""Where work on a message runs, so that a call never queues behind a much larger one."""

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


async def deeply(work: Callable[..., T], *arguments: Any) -> T:
    """For work that may run a neural model, and so is slow at any size."""
    return await asyncio.get_running_loop().run_in_executor(_deep, work, *arguments)


async def by_size(size: int, work: Callable[..., T], *arguments: Any) -> T:
    if size <= INLINE_BYTES:
        return work(*arguments)
    lane = _medium if size <= LARGE_BYTES else _large
    return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)
