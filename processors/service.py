"""The processors as a service: the stages, the runner that the log calls for, reloading and health."""

import asyncio
import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from aiohttp import web

from infra import metrics
from infra.http import listening
from infra.reloading import reloading
from infra.store import open_store
from infra.tasks import run_together
from processors.pipeline import NAMES, Pipeline, open_pipeline, stages
from processors.runners import Runner, embedded
from schemas.config import Config
from schemas.errors import ConfigError, CustomsError

logger = logging.getLogger(__name__)

LOCK_SECONDS: Final = 60  # a command that is catching up holds the journals for a while
DRAIN_SECONDS: Final = 8
STORE_CLOSE_SECONDS: Final = 3


async def serve(
    path: Path, config: Config, stop: asyncio.Event, names: Collection[str] = NAMES, health: str | None = None
) -> None:
    """Until `stop` is set."""
    if not config.kafka and set(names) != set(NAMES):
        raise ConfigError("stages can run apart only with Kafka: set `kafka`, or leave out --stage")
    if not stages(config, names):
        raise ConfigError("the webhook stage has nothing to do: set `alerts.sinks`")

    async def reload(changed: Config) -> None:
        await pipeline.reload(changed)
        logger.info("the processors' new configuration is in force")

    async def work() -> None:
        if config.kafka:
            await embedded.retire(pipeline)
        log = f"Kafka at {config.kafka.bootstrap}" if config.kafka else "the journal"
        while True:
            pipeline.regrouped.clear()
            logger.info("processing %s: %s", log, ", ".join(pipeline.workers))
            workers = pipeline.workers.values()
            ticks = [worker.keep_ticking() for worker in workers]
            await run_together(pipeline.regrouped.wait(), runner.run(workers), *ticks)

    async def wind_down() -> None:
        await stop.wait()
        try:
            await asyncio.wait_for(runner.drain(pipeline.workers.values()), DRAIN_SECONDS)
        except TimeoutError:
            logger.warning("stopping with work left in the log; it will be done at the next start")

    async with AsyncExitStack() as stack:
        runner: Runner
        if config.kafka:
            from processors.runners.faust_app import FaustRunner

            runner = FaustRunner(config.kafka)
        elif await _hold_journals(config, stop, stack):
            runner = stack.enter_context(closing(embedded.JournalRunner(config)))
        else:
            return
        if "ledger" in names and not config.clickhouse:
            stack.enter_context(_lending_store(config))
        pipeline = await stack.enter_async_context(open_pipeline(config, names, patient=True))
        await stack.enter_async_context(metrics.publishing(config))
        await stack.enter_async_context(reloading(path, config, reload))
        if health:
            await stack.enter_async_context(_serving_health(pipeline, config, health))
        await run_together(work(), wind_down())


async def _hold_journals(config: Config, stop: asyncio.Event, stack: AsyncExitStack) -> bool:
    """False if `stop` was set first."""
    folder = embedded.folder_of(config)
    for attempt in range(int(LOCK_SECONDS / embedded.POLL_SECONDS)):
        if lock := embedded.runner_lock(config):
            return bool(stack.enter_context(lock))
        if stop.is_set():
            return False
        if attempt == 0:
            logger.warning("waiting for another process to finish with %s", folder)
        await asyncio.sleep(embedded.POLL_SECONDS)
    raise CustomsError(f"other processors are running on {folder}. To run several, use Kafka")


@contextmanager
def _lending_store(config: Config) -> Iterator[None]:
    """Hold the embedded engine for everyone, as soon as no other worker does. Stages use it either way."""
    done = threading.Event()

    def lend() -> None:
        while not done.is_set():
            with suppress(CustomsError, OSError), open_store(config, serve=True):  # the ledger reports these
                done.wait()
            done.wait(1)

    thread = threading.Thread(target=lend, name="store", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(STORE_CLOSE_SECONDS)


def _serving_health(pipeline: Pipeline, config: Config, address: str) -> AbstractAsyncContextManager[None]:
    async def healthz(_: web.Request) -> web.Response:
        problems = [f"{name}: {each.problem}" for name, each in pipeline.workers.items() if each.problem]
        return web.Response(text="\n".join(problems or ["ok"]) + "\n", status=503 if problems else 200)

    async def numbers(_: web.Request) -> web.Response:
        return web.Response(body=metrics.render(config), headers={"Content-Type": metrics.CONTENT_TYPE})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", numbers)])
    return listening(web.AppRunner(app, access_log=None, shutdown_timeout=1), address)
