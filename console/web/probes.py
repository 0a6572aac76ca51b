"""The admin port's probes and metrics."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from infra import metrics
from schemas.config import Config

Probe = Callable[[], Awaitable[str | None]]


def add_probes(app: web.Application, config: Config, problem: Probe) -> web.Application:
    """`problem` says why the process is not ready, or gives None."""

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        why = await problem()
        return web.Response(text=f"{why or 'ready'}\n", status=503 if why else 200)

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics.render(config), headers={"Content-Type": metrics.CONTENT_TYPE})

    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", scrape)])
    return app
