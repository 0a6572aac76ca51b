"""Asks a server what it speaks and offers, in the newest revision that it knows."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.protocol.jsontext import get, parse_tolerantly
from gateway.protocol.messages import END_SESSION
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.refusal import UpstreamFault, upstream_fault
from gateway.upstream.server import OwnSession, Server
from schemas.config.limits import Limits
from schemas.config.routes import Route


@dataclass(frozen=True)
class Survey:
    version: str
    name: str
    tools: list[Any]
    resources: list[Any]
    templates: list[Any]
    prompts: list[Any]


async def survey(route: Route) -> Survey:
    """Raises an UpstreamFault."""
    upstream = Server.of(route, Limits(), None, time)
    session = OwnSession(upstream, {"mcp-protocol-version": MODERN})

    async def listed(method: str, key: str) -> list[Any]:
        return list(map(parse_tolerantly, await session.list_all(method, key)))

    async def optional(method: str, key: str) -> list[Any]:
        try:
            return await listed(method, key)
        except UpstreamFault:
            return []

    try:
        greeting = await _greet(session)
        server = greeting.get("serverInfo") or get(greeting, "_meta", "io.modelcontextprotocol/serverInfo")
        return Survey(
            session.headers["mcp-protocol-version"],
            str(get(server, "name") or ""),
            await listed("tools/list", "tools"),
            await optional("resources/list", "resources"),
            await optional("resources/templates/list", "resourceTemplates"),
            await optional("prompts/list", "prompts"),
        )
    finally:
        if "mcp-session-id" in session.headers:
            with suppress(UpstreamFault):
                await session.tell(END_SESSION)
        upstream.transport.close()


async def _greet(session: OwnSession) -> dict[str, Any]:
    async def result_of(method: str, params: dict[str, Any]) -> Any:
        try:
            return (await session.ask(method, params)).value.get("result")
        except UpstreamFault as fault:
            if fault.outcome != "invalid":
                raise
            return None

    discovered = await result_of("server/discover", {})
    if isinstance(discovered, dict) and MODERN in str(discovered.get("supportedVersions", MODERN)):
        return discovered
    session.headers.clear()
    hello = {
        "protocolVersion": LEGACY[0],
        "capabilities": {},
        "clientInfo": {"name": "customs", "version": "1"},
    }
    initialized = await result_of("initialize", hello)
    if not isinstance(version := get(initialized, "protocolVersion"), str):
        reason = "it answers neither server/discover nor initialize; is this its Streamable HTTP endpoint?"
        raise upstream_fault("invalid", reason)
    if version not in LEGACY:
        raise upstream_fault("invalid", f"it speaks only revision {version}, which Customs does not serve")
    session.headers["mcp-protocol-version"] = version
    await session.tell("notifications/initialized")
    return dict(initialized)
