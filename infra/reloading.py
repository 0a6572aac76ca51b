"""Keeps a process's configuration equal to the file. Every long-running command reloads this way."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from infra import metrics
from infra.config_file import load_config
from schemas.config import Config
from schemas.config.restart import keep_fixed
from schemas.errors import ConfigError, CustomsError, Unrecordable

logger = logging.getLogger(__name__)

POLL_SECONDS = 1

# Puts a configuration in force, whole or not at all. Raises a CustomsError to refuse it.
Apply = Callable[[Config], Awaitable[None]]

# What else a SIGHUP does in this process: a signal can have only one handler.
on_hangup: list[Callable[[], None]] = []
_hangups = 0


def hang_up() -> None:
    """The handler of SIGHUP."""
    global _hangups
    _hangups += 1
    for action in on_hangup:
        action()


def _stamps(paths: Sequence[Path]) -> list[object]:
    stamps: list[object] = [_hangups]
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return stamps


async def _reload(path: Path, running: Config, apply: Apply) -> Config:
    loaded = await asyncio.to_thread(load_config, path)
    if not loaded.model_fields_set:
        raise ConfigError(f"{path} is empty")
    config, refused = keep_fixed(running, loaded)
    if refused:
        logger.warning("not applied: a change of %s needs a restart", ", ".join(refused))
    await apply(config)
    return config


async def _follow(paths: Sequence[Path], config: Config, apply: Apply) -> None:
    # The file may have changed since `config` was read from it, which only reading it again can show.
    seen = _stamps(paths)
    with suppress(CustomsError):
        seen = seen if await asyncio.to_thread(load_config, paths[0]) == config else []
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if (stamps := _stamps(paths)) == seen:
            continue
        try:
            config = await _reload(paths[0], config, apply)
            metrics.POLICY_RELOADS.add(("applied",))
        except Unrecordable:
            continue  # tried again once the log is back
        except CustomsError as error:
            metrics.POLICY_RELOADS.add(("refused",))
            logger.error("not reloaded, so the previous configuration stays in force: %s", error)
        except Exception:
            logger.exception("reloading failed, and will be tried again")
            continue
        seen = stamps


@asynccontextmanager
async def reloading(
    path: Path, config: Config, apply: Apply, also: Sequence[Path] = ()
) -> AsyncIterator[None]:
    """Calls `apply` whenever the file, or one of `also`, changes, and on SIGHUP."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hang_up)
    task = asyncio.create_task(_follow([path, *also], config, apply))
    try:
        yield
    finally:
        task.cancel()
