"""The yardstick: an aiohttp relay that does nothing else, on the same event loop as the gateway."""

import sys

import aiohttp
import uvloop
from aiohttp import web

HOP_BY_HOP = {"host", "content-length", "transfer-encoding", "connection", "authorization"}


async def application(upstream):
    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def relay(request):
        headers = {name: value for name, value in request.headers.items() if name.lower() not in HOP_BY_HOP}
        async with http.post(upstream, data=await request.read(), headers=headers) as answer:
            return web.Response(
                body=await answer.read(), status=answer.status, content_type=answer.content_type
            )

    app = web.Application(client_max_size=64 << 20)
    app.router.add_post("/{route}/mcp", relay)
    return app


if __name__ == "__main__":
    port, upstream = sys.argv[1:]
    web.run_app(
        application(upstream), host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop()
    )
