"""The processors as a service: the stages in the shell that the log calls for, and their health."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, suppress
from typing import BinaryIO, Final

from aiohttp import web

from infra import metrics
from infra.http import listening
from infra.tasks import run_all, run_together
from processors.pipeline import NAMES, Pipeline, open_pipeline
from processors.runners import embedded
from schemas.config import Config
from schemas.errors import ConfigError, CustomsError

logger = logging.getLogger(__name__)

# A command that is catching up holds the journals for a while.
LOCK_SECONDS: Final = 60
DRAIN_SECONDS: Final = 8
KAFKA_DRAIN_SECONDS: Final = 4


async def serve(
    config: Config, stop: asyncio.Event, names: Collection[str] = NAMES, health: str | None = None
) -> None:
    """Until `stop` is set."""
    if not config.kafka and set(names) != set(NAMES):
        raise ConfigError("stages can run apart only with Kafka: set `kafka`, or leave out --stage")
    if set(names) == {"webhook"} and not config.alerts.webhook:
        raise ConfigError("the webhook stage has nothing to do: set `alerts.webhook`")
    async with AsyncExitStack() as stack:
        if not config.kafka:
            if not (lock := await _wait_for_journals(config, stop)):
                return
            stack.enter_context(lock)
        pipeline = await stack.enter_async_context(open_pipeline(config, names, service=True))
        await stack.enter_async_context(metrics.publishing(config))
        if health:
            await stack.enter_async_context(_serving_health(pipeline, health))
        log = f"Kafka at {config.kafka.bootstrap}" if config.kafka else "the journal"
        logger.info("processing %s: %s", log, ", ".join(pipeline.workers))
        ticks = [worker.keep_ticking() for worker in pipeline.workers.values()]
        if config.kafka:
            await run_together(_grace(stop), _consume(pipeline, stop), *ticks)
            ending = _finish(pipeline)
        else:
            runner = stack.enter_context(
                closing(embedded.Runner(embedded.folder_of(config), pipeline.workers))
            )
            await run_together(stop.wait(), runner.run(), *ticks)
            ending = runner.drain(embedded.DEEP_AT_STOP_SECONDS)
        try:
            await asyncio.wait_for(ending, DRAIN_SECONDS)
        except TimeoutError:
            logger.warning("stopping with work left in the log; it will be done at the next start")


async def _wait_for_journals(config: Config, stop: asyncio.Event) -> BinaryIO | None:
    deadline = time.monotonic() + LOCK_SECONDS
    folder = embedded.folder_of(config)
    if not (lock := embedded.runner_lock(config)):
        logger.warning("waiting for another process to finish with %s", folder)
    while not (lock or stop.is_set()):
        if time.monotonic() > deadline:
            raise CustomsError(f"other processors are running on {folder}. To run several, use Kafka")
        await asyncio.sleep(embedded.POLL_SECONDS)
        lock = embedded.runner_lock(config)
    return lock


async def _grace(stop: asyncio.Event) -> None:
    await stop.wait()
    await asyncio.sleep(KAFKA_DRAIN_SECONDS)


async def _consume(pipeline: Pipeline, stop: asyncio.Event) -> None:
    from processors.runners.faust_app import consume

    settings = pipeline.config.kafka
    assert settings
    await embedded.retire(pipeline)
    await run_all(*(consume(settings, worker, stop) for worker in pipeline.workers.values()))


async def _finish(pipeline: Pipeline) -> None:
    for name in ("rules", "guard"):
        with suppress(KeyError):
            await pipeline.workers[name].finish()


def _serving_health(pipeline: Pipeline, address: str) -> AbstractAsyncContextManager[None]:
    async def healthz(_: web.Request) -> web.Response:
        problems = [f"{name}: {each.problem}" for name, each in pipeline.workers.items() if each.problem]
        return web.Response(text="\n".join(problems or ["ok"]) + "\n", status=503 if problems else 200)

    async def numbers(_: web.Request) -> web.Response:
        return web.Response(
            body=metrics.render(pipeline.config), headers={"Content-Type": metrics.CONTENT_TYPE}
        )

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", numbers)])
    return listening(web.AppRunner(app, access_log=None, shutdown_timeout=1), address)
