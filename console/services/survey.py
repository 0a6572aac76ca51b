"""Asks a server what it speaks and offers, in the newest revision that it knows."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.protocol.jsontext import get, parse_tolerantly
from gateway.protocol.revisions import LEGACY, MODERN
from gateway.refusal import UpstreamFault
from gateway.upstream import FAILURES, Upstream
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
    upstream = Upstream(route, Limits())
    session = {"mcp-protocol-version": MODERN}

    async def listed(method: str, key: str) -> list[Any]:
        return list(map(parse_tolerantly, await upstream.list_all(method, key, session)))

    async def optional(method: str, key: str) -> list[Any]:
        try:
            return await listed(method, key)
        except UpstreamFault:
            return []

    try:
        greeting = await _greet(upstream, session)
        server = greeting.get("serverInfo") or get(greeting, "_meta", "io.modelcontextprotocol/serverInfo")
        return Survey(
            session["mcp-protocol-version"],
            str(get(server, "name") or ""),
            await listed("tools/list", "tools"),
            await optional("resources/list", "resources"),
            await optional("resources/templates/list", "resourceTemplates"),
            await optional("prompts/list", "prompts"),
        )
    finally:
        if "mcp-session-id" in session:
            with suppress(UpstreamFault, *FAILURES):
                (await upstream.send("DELETE", b"", session, None, upstream.own_waits)).close()
        await upstream.close()


async def _greet(upstream: Upstream, session: dict[str, str]) -> dict[str, Any]:
    async def result_of(method: str, params: dict[str, Any]) -> Any:
        try:
            return get(parse_tolerantly(await upstream.ask(method, params, session)), "result")
        except UpstreamFault as fault:
            if fault.outcome != "invalid":
                raise
            return None

    discovered = await result_of("server/discover", {})
    if isinstance(discovered, dict) and MODERN in str(discovered.get("supportedVersions", MODERN)):
        return discovered
    session.clear()
    hello = {
        "protocolVersion": LEGACY[0],
        "capabilities": {},
        "clientInfo": {"name": "customs", "version": "1"},
    }
    initialized = await result_of("initialize", hello)
    if not isinstance(version := get(initialized, "protocolVersion"), str):
        reason = "it answers neither server/discover nor initialize; is this its Streamable HTTP endpoint?"
        raise UpstreamFault("invalid", reason)
    if version not in LEGACY:
        raise UpstreamFault("invalid", f"it speaks only revision {version}, which Customs does not serve")
    session["mcp-protocol-version"] = version
    await upstream.ask("notifications/initialized", {}, session)
    return dict(initialized)
