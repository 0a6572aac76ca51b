"""The peer: FastMCP's proxy, with one connected client for all calls. It inspects and records nothing."""

import asyncio
import sys

from fastmcp import Client
from fastmcp.server.providers.proxy import FastMCPProxy


async def main(port, upstream):
    async with Client(upstream) as client:
        proxy = FastMCPProxy(client_factory=lambda: client)
        options = {"show_banner": False, "log_level": "error", "json_response": True, "stateless_http": True}
        await proxy.run_http_async(host="127.0.0.1", port=int(port), path="/crm/mcp", **options)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
