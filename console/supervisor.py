"""Runs other `customs` commands as child processes, which never outlive this one."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

from console.cli import SUPERVISED
from infra import reloading
from schemas.errors import ConfigError, CustomsError

logger = logging.getLogger(__name__)

CUSTOMS = (sys.executable, "-P", "-m", "console")
STOP_SECONDS = 30
STEADY_SECONDS = 10  # a child that fails sooner, at its first start, cannot start at all
MAX_PAUSE_SECONDS = 30


class Supervisor:
    """Handles a command's signals, and its children. Make it first, so that it covers start-up too."""

    def __init__(self) -> None:
        self.stop_seconds: float = STOP_SECONDS  # how long a child may take to stop, before it is killed
        self._children: list[asyncio.subprocess.Process] = []
        self._keepers: list[asyncio.Task[None]] = []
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
    async def running(self, *commands: tuple[str, ...], restart: bool = False) -> AsyncIterator[None]:
        """Starts a child for each command line, and at the end stops them all together."""
        keepers = [asyncio.create_task(self._keep(arguments, restart)) for arguments in commands]
        self._keepers += keepers
        try:
            await asyncio.sleep(0)  # lets them start
            yield
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)

    async def _keep(self, arguments: tuple[str, ...], restart: bool) -> None:
        """Runs a child until it ends. With `restart`, one that crashes once it has started runs again."""
        failures, clock = 0, asyncio.get_running_loop().time
        while True:
            began = clock()
            code = await self._run(arguments)
            steady = clock() - began > STEADY_SECONDS
            if not code or self.signalled.is_set():
                return
            if not restart or (code > 0 and not steady and not failures):
                failure = ConfigError if code == ConfigError.exit_code else CustomsError
                raise failure(f"a child process ended with code {code}, so the others were stopped")
            failures = 1 if steady else failures + 1
            seconds = min(2 ** (failures - 1), MAX_PAUSE_SECONDS)
            logger.error(
                "`customs %s` ended with code %s; restarting it in %s s", arguments[0], code, seconds
            )
            await asyncio.sleep(seconds)

    async def _run(self, arguments: tuple[str, ...]) -> int:
        child = await asyncio.create_subprocess_exec(
            *CUSTOMS, *arguments, stdin=asyncio.subprocess.PIPE, env={**os.environ, SUPERVISED: "1"}
        )
        self._children.append(child)
        try:
            return await child.wait()
        finally:
            self._children.remove(child)
            await _stop(child, self.stop_seconds)

    async def wait(self, *work: Awaitable[None]) -> None:
        """Returns at a signal, or when any of the work is done. Raises if a child fails first."""
        tasks: list[asyncio.Future[Any]] = list(map(asyncio.ensure_future, (*work, self.signalled.wait())))
        done, _ = await asyncio.wait([*tasks, *self._keepers], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        for task in done:
            task.result()


async def _stop(child: asyncio.subprocess.Process, seconds: float) -> None:
    with suppress(ProcessLookupError):
        child.terminate()
        try:
            await asyncio.wait_for(child.wait(), seconds)
        except TimeoutError:
            child.kill()
    await child.wait()
