"""Helpers for tasks that run until they are cancelled."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()


async def pause(seconds: float) -> None:
    """Sleep, unless the task has been cancelled. aiokafka swallows a cancellation that meets it closing."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    await asyncio.sleep(seconds)


async def run_together(*jobs: Coroutine[Any, Any, object]) -> None:
    """Until the first of them ends. The others are then cancelled, and its exception is raised as it is."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task, and keeps it from being collected while nobody waits for it."""
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.discard)
    return task


async def once(
    running: dict[Any, asyncio.Task[T]], key: object, work: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Calls that race for one key share one run of the work, which goes on even if they all leave."""
    if key not in running:
        running[key] = asyncio.create_task(work())
        running[key].add_done_callback(lambda _: running.pop(key))
    return await asyncio.shield(running[key])


def in_own_thread(name: str, work: Callable[[], T]) -> asyncio.Future[T]:
    """Not an executor's thread, for which the process would wait at exit however long the work takes."""
    done = Future[T]()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()
    threading.Thread(target=run, name=name, daemon=True).start()
    return asyncio.wrap_future(done)
