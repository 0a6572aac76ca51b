"""For loops that try again."""

import asyncio


async def pause(seconds: float) -> None:
    """Sleep, unless the task has been cancelled. aiokafka swallows a cancellation that meets it closing."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    await asyncio.sleep(seconds)
