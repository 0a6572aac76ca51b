"""One gateway process: starts, keeps its configuration and keys fresh, and stops."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from gateway.audit import Recorder
from gateway.inspection import mask_policy
from gateway.server import Front
from gateway.state import Services, Setup
from infra import metrics
from infra.config_file import load_config
from infra.control import ControlState
from infra.http import listening, raise_file_limit
from infra.keys import Keys
from infra.log import open_log
from infra.tls import server_context
from schemas.config import Config
from schemas.errors import ConfigError, CustomsError, Unrecordable
from schemas.log import Log

logger = logging.getLogger(__name__)

TICK_SECONDS = 1
# How long calls in progress may take to finish when the gateway is told to stop.
GRACE_SECONDS = 5
# How long a thread that inspects a large message may keep the event loop from running.
SWITCH_SECONDS = 0.0005
# Containers made between searches for garbage. At the default, 700, a large parse is mostly search.
GARBAGE_THRESHOLD = 100_000

_RINGS = ("seal", "fingerprint", "upstream", "development")
_NEED_RESTART = ("listen", "admin_listen", "tls", "workers", "data_dir", "keys_dir", "kafka")


class Gateway:
    def __init__(self, path: Path, config: Config, services: Services, log: Log) -> None:
        self._path, self._services, self._log = path, services, log
        self.front = Front(Setup(config, services))
        self._retired: list[Setup] = []
        self._stamps = self._read_stamps()

    @property
    def problem(self) -> str | None:
        """Why calls cannot be decided and recorded, or None."""
        return self._log.problem or (
            None if self.front.ready else "the policy's activation is not recorded yet"
        )

    async def activate(self, setup: Setup) -> None:
        """A policy comes into force only once its text is on record."""
        await self._services.recorder.policy(setup.version, mask_policy(setup.config, setup.text))
        if (previous := self.front.setup) is not setup:
            previous.successor = setup
            self._retired.append(previous)
        self.front.setup, self.front.ready = setup, True
        logger.info("policy %s is in force", setup.version)

    def reload_soon(self) -> None:
        self._stamps = []

    async def keep_fresh(self) -> None:
        while True:
            for issuer in self.front.setup.verifier.issuers:
                issuer.refresh_if_due()
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self._tick()
            except Unrecordable:
                pass  # tried again at the next tick
            except Exception:
                logger.exception("reloading or tidying failed, and will be tried again")

    async def _tick(self) -> None:
        metrics.OPEN_CALLS.set((), len(self._services.open_calls))
        await self._services.recorder.flush_counts()
        for setup in [setup for setup in self._retired if not setup.open_calls]:
            self._retired.remove(setup)
            await setup.close()
        if not self.front.ready:
            await self.activate(self.front.setup)
        if (stamps := self._read_stamps()) != self._stamps:
            await self._reload()
            self._stamps = stamps

    async def close(self) -> None:
        await self._services.recorder.flush_counts()
        for setup in (*self._retired, self.front.setup):
            await setup.close()

    def _read_stamps(self) -> list[object]:
        stamps: list[object] = []
        for path in (self._path, *(self._services.keys.folder / f"{ring}.json" for ring in _RINGS)):
            with suppress(OSError):
                status = path.stat()
                stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
        return stamps

    async def _reload(self) -> None:
        current = self.front.setup
        try:
            config = await asyncio.to_thread(load_config, self._path)
            fixed = {name: getattr(current.config, name) for name in _NEED_RESTART}
            if changed := [name for name, value in fixed.items() if getattr(config, name) != value]:
                logger.warning("a change of %s takes effect at the next start", ", ".join(changed))
            if not config.model_fields_set:
                raise ConfigError(f"{self._path} is empty")
            setup = await asyncio.to_thread(Setup, config.model_copy(update=fixed), self._services, current)
        except CustomsError as error:
            metrics.POLICY_RELOADS.add(("refused",))
            logger.error("not reloaded, so policy %s stays in force: %s", current.version, error)
            return
        await self.activate(setup)
        metrics.POLICY_RELOADS.add(("applied",))


@asynccontextmanager
async def running(path: Path, config: Config, *, share_port: bool = False) -> AsyncIterator[Gateway]:
    keys = Keys(config)
    with suppress(ConfigError):  # made now, so that a copy of the keys is whole if a route needs it later
        keys.ring("upstream")
    raise_file_limit()
    async with (
        open_log(config) as log,
        ControlState(config, keys, log) as control,
        metrics.publishing(config),
    ):
        gateway = Gateway(path, config, Services(keys, control, Recorder(config, log)), log)
        with suppress(Unrecordable):
            await gateway.activate(gateway.front.setup)
        upkeep = asyncio.create_task(gateway.keep_fresh())
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.reload_soon)
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.set_threshold(GARBAGE_THRESHOLD)
        gc.freeze()  # what start-up made lives for good, and need not be searched for garbage
        try:
            tls = server_context(config.tls) if config.tls else None
            async with listening(
                web.ServerRunner(gateway.front, shutdown_timeout=GRACE_SECONDS / 2),
                config.listen,
                tls,
                share_port=share_port,
            ):
                yield gateway
                gateway.front.setup.services.stopping = True
        finally:
            upkeep.cancel()
            await gateway.close()
