"""One gateway process: starts, keeps its configuration and keys fresh, and stops."""

import asyncio
import ctypes
import gc
import logging
import platform
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from gateway.http.listener import Listener
from gateway.inspection.inspector import mask_policy
from gateway.registry import InForce, Registry
from gateway.workers import Workers
from infra import metrics
from infra.control import ControlState
from infra.http import listening, raise_file_limit
from infra.keys import Keys
from infra.log import open_log
from infra.reloading import reloading
from infra.tasks import run_together
from infra.tls import server_context
from schemas.clock import Clock
from schemas.config import Config
from schemas.config.limits import MIB
from schemas.errors import ConfigError, Unrecordable
from schemas.log import Log

logger = logging.getLogger(__name__)

TICK_SECONDS = 1
# How long a thread that inspects a large message may keep the event loop from running.
SWITCH_SECONDS = 0.0005
# Containers made between searches for garbage. At the default, 700, a large parse is mostly search.
GARBAGE_THRESHOLD = 100_000
# glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD. Left to itself it raises them to 32 and 64 MB, and then keeps
# the memory of large messages in each thread's arena.
MALLOC_OPTIONS = {-3: 4 * MIB, -1: 16 * MIB}

_RINGS = ("seal", "fingerprint", "upstream", "development")


class Gateway:
    def __init__(self, registry: Registry, log: Log) -> None:
        self._registry, self._log = registry, log
        self.listener = Listener(registry)

    @property
    def problem(self) -> str | None:
        """Why calls cannot be decided and recorded, or None."""
        waiting = None if self.listener.ready else "the policy's activation is not recorded yet"
        return self._log.problem or waiting

    async def reload(self, config: Config) -> None:
        await self.activate(
            await asyncio.to_thread(self._registry.reconcile, config, self._registry.in_force)
        )

    async def activate(self, ready: InForce) -> None:
        """Records a policy's text, and only then puts it in force."""
        snapshot = ready.snapshot
        await ready.recorder.policy(snapshot.version, mask_policy(snapshot.config, snapshot.text))
        self._registry.install(ready)
        self.listener.ready = True
        logger.info("policy %s is in force", snapshot.version)

    async def keep_up(self) -> None:
        """Once a second: refreshes issuers' keys, reviews the open calls, and records what is pending."""
        registry = self._registry
        while True:
            self._review()
            await asyncio.sleep(TICK_SECONDS)
            with suppress(Unrecordable):  # tried again at the next tick
                await registry.strangers.record_counts(registry.in_force.recorder)
                if not self.listener.ready:
                    await self.activate(registry.in_force)

    def _review(self) -> None:
        registry = self._registry
        for issuer in registry.in_force.verifier.issuers:
            issuer.refresh_if_due()
        for call in registry.open_calls:
            call.review()
        metrics.OPEN_CALLS.set((), len(registry.open_calls))
        metrics.BUFFERED_BYTES.set((), registry.budget.used)


@asynccontextmanager
async def running(
    path: Path, config: Config, *, share_port: bool = False, clock: Clock = time
) -> AsyncIterator[Gateway]:
    keys = Keys(config)
    with suppress(ConfigError):  # made now, so that a copy of the keys is whole if a route needs it later
        keys.ring("upstream")
    async with (
        open_log(config) as log,
        ControlState(config, keys, log) as control,
        metrics.publishing(config),
        AsyncExitStack() as siblings,
    ):
        workers = Workers(config, clock)
        port_file = siblings.enter_context(workers.numbered()) if workers.count > 1 else None
        registry = Registry(config, keys, control, log, clock, workers)
        gateway = Gateway(registry, log)
        with suppress(Unrecordable):
            await gateway.activate(registry.in_force)
        upkeep = asyncio.create_task(
            run_together(
                gateway.keep_up(),
                registry.shared.watch(),
                registry.rates.give_back(),
                registry.memory.watch(lambda: registry.in_force.snapshot.holds.contains_someone),
            )
        )
        runner = web.ServerRunner(gateway.listener)
        tls = server_context(config.tls) if config.tls else None
        try:
            if port_file:
                inner = web.ServerRunner(Listener(registry, gateway.listener.handle_handed_on))
                await siblings.enter_async_context(listening(inner, "127.0.0.1:0"))
                port_file.write_text(str(inner.addresses[0][1]))
            async with (
                reloading(path, config, gateway.reload, [keys.folder / f"{ring}.json" for ring in _RINGS]),
                listening(runner, config.listen, tls, share_port=share_port),
            ):
                yield gateway
        finally:
            upkeep.cancel()
            with suppress(Unrecordable):
                await registry.strangers.record_counts(registry.in_force.recorder)
            for server in registry.in_force.servers.values():
                server.transport.close()
            await registry.nursery.emptied()
            await registry.shared.state.aclose()


def tune_process() -> None:
    """Sets the interpreter up for a process that does nothing but relay. Call it once it has started."""
    raise_file_limit()
    sys.setswitchinterval(SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)
    gc.set_threshold(GARBAGE_THRESHOLD)
    gc.freeze()  # what start-up made lives for good, and need not be searched for garbage
