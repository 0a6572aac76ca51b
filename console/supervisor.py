"""Runs other `customs` commands as child processes, which never outlive this one."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from console.cli import SUPERVISED
from schemas.errors import CustomsError

STOP_SECONDS = 30

Process = asyncio.subprocess.Process


@asynccontextmanager
async def child(*arguments: object) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "console", *map(str, arguments)),
        stdin=asyncio.subprocess.PIPE,
        env={**os.environ, SUPERVISED: "1"},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
            except TimeoutError:
                process.kill()
        await process.wait()


class Supervisor:
    """Made at the start, so that a signal during start-up also stops everything in order."""

    def __init__(self) -> None:
        self.children: list[Process] = []
        self._signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled.set)

    def pass_on_hangups(self, processes: Sequence[Process]) -> None:
        def pass_on() -> None:
            for process in processes:
                process.send_signal(signal.SIGHUP)

        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, pass_on)

    async def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, unless a signal comes or a child fails first."""
        tasks = [asyncio.create_task(work), asyncio.create_task(self.wait())]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()

    async def wait(self) -> None:
        """Until a signal. Raises if a child fails first."""
        waits = [
            asyncio.ensure_future(w) for w in (self._signalled.wait(), *(c.wait() for c in self.children))
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        codes = [process.returncode for process in self.children if process.returncode]
        if codes and not self._signalled.is_set():
            error = CustomsError(f"a child process ended with code {codes[0]}, so the others were stopped")
            error.exit_code = 2 if codes[0] == 2 else 1
            raise error
