"""Helpers for tasks that run until they are cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def pause(seconds: float) -> None:
    """Sleep, unless the task has been cancelled. aiokafka swallows a cancellation that meets it closing."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    await asyncio.sleep(seconds)


async def run_together(*jobs: Coroutine[Any, Any, object], until: str = asyncio.FIRST_COMPLETED) -> None:
    """Until the first of them ends. The others are then cancelled, and its exception is raised as it is."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def run_all(*jobs: Coroutine[Any, Any, object]) -> None:
    """Until all of them have ended, or one has raised."""
    await run_together(*jobs, until=asyncio.FIRST_EXCEPTION)
