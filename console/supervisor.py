"""Runs other `customs` commands as child processes, which never outlive this one."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from console.cli import SUPERVISED
from infra import reloading
from schemas.errors import ConfigError, CustomsError

CUSTOMS = (sys.executable, "-P", "-m", "console")
STOP_SECONDS = 30


class Supervisor:
    """Handles a command's signals, and its children. Make it first, so that it covers start-up too."""

    def __init__(self) -> None:
        self._children: list[asyncio.subprocess.Process] = []
        self.signalled = asyncio.Event()
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.signalled.set)
        loop.add_signal_handler(signal.SIGHUP, reloading.hang_up)
        reloading.on_hangup.append(self._reload_children)

    def _reload_children(self) -> None:
        # Not with a signal, which would kill a child that is still starting.
        for child in self._children:
            if child.stdin and not child.stdin.is_closing():
                child.stdin.write(b"\n")

    @asynccontextmanager
    async def running(self, *commands: tuple[str, ...]) -> AsyncIterator[None]:
        """Starts a child for each command line, and at the end stops them all together."""
        children, environment = [], {**os.environ, SUPERVISED: "1"}
        try:
            for arguments in commands:
                child = await asyncio.create_subprocess_exec(
                    *CUSTOMS, *arguments, stdin=asyncio.subprocess.PIPE, env=environment
                )
                children.append(child)
                self._children.append(child)
            yield
        finally:
            await asyncio.gather(*map(_stop, children))

    async def wait(self, *work: Awaitable[None]) -> None:
        """Returns at a signal, or when any of the work is done. Raises if a child fails first."""
        endings = (*work, self.signalled.wait(), *(child.wait() for child in self._children))
        done, pending = await asyncio.wait(
            list(map(asyncio.ensure_future, endings)), return_when=asyncio.FIRST_COMPLETED
        )
        for task in pending:
            task.cancel()
        for task in done:
            task.result()
        codes = [child.returncode for child in self._children if child.returncode]
        if codes and not self.signalled.is_set():
            failure = ConfigError if codes[0] == ConfigError.exit_code else CustomsError
            raise failure(f"a child process ended with code {codes[0]}, so the others were stopped")


async def _stop(child: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        child.terminate()
        try:
            await asyncio.wait_for(child.wait(), STOP_SECONDS)
        except TimeoutError:
            child.kill()
    await child.wait()
