"""Asks a server what it speaks and offers, in the newest revision that it knows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.protocol.jsontext import get, parse_tolerantly
from gateway.protocol.messages import LISTS, META
from gateway.protocol.revisions import MODERN
from gateway.refusal import UpstreamFault, upstream_fault
from gateway.upstream.children import Nursery
from gateway.upstream.credentials import Credentials
from gateway.upstream.server import OwnSession, Server, transport_of
from gateway.upstream.transport import VERSION
from schemas.config.limits import Limits
from schemas.config.routes import Route


@dataclass(frozen=True)
class Survey:
    """With no arguments, that of a server which could not be asked."""

    version: str = MODERN
    name: str = ""
    tools: Sequence[Any] = ()
    resources: Sequence[Any] = ()
    templates: Sequence[Any] = ()
    prompts: Sequence[Any] = ()


async def survey(route: Route, private: Sequence[Path] = ()) -> Survey:
    """Raises an UpstreamFault. A program is kept from the `private` paths, as the gateway would keep it."""
    nursery, limits = Nursery(private=lambda: private), Limits()
    server = Server(route, transport_of("", route, limits, time, nursery), Credentials(route, None), limits)
    session = OwnSession(server, {VERSION: MODERN})

    async def listed(method: str) -> list[Any]:
        return list(map(parse_tolerantly, await session.list_all(method, LISTS[method])))

    async def optional(method: str) -> list[Any]:
        try:
            return await listed(method)
        except UpstreamFault:
            return []

    try:
        greeting = await _greet(session)
        return Survey(
            session.server_version or MODERN,
            str(get(greeting, "_meta", META + "serverInfo", "name") or ""),
            await listed("tools/list"),
            *[await optional(f"{noun}/list") for noun in ("resources", "resources/templates", "prompts")],
        )
    finally:
        server.transport.close()
        await nursery.emptied()


async def _greet(session: OwnSession) -> Any:
    try:
        if greeting := (await session.ask("server/discover", {})).value.get("result"):
            return greeting
    except UpstreamFault as fault:
        if fault.outcome != "invalid":
            raise
    reason = "it answers neither server/discover nor initialize; is this its MCP endpoint?"
    raise upstream_fault("invalid", reason)
