"""Finds the definition of the tool that a call names, and asks the server if no list has shown it."""

from functools import partial

from gateway.budget import Hold
from gateway.catalogue.definitions import Definition, KnownTool
from gateway.exchange.values import Authorized
from gateway.registry import InForce, Registry
from gateway.upstream.server import OwnSession


async def find_tool(
    registry: Registry, in_force: InForce, call: Authorized, refresh: bool = False
) -> KnownTool:
    catalogue, scope, name = in_force.catalogues[call.route.name], call.caller.scope, call.opened.tool
    listed = catalogue.list_for(scope)
    if refresh or listed.lacks(name):
        await listed.refresh(partial(_fetch_tools, registry, in_force, call), name)
    return catalogue.find(scope, name, listed)


async def _fetch_tools(registry: Registry, in_force: InForce, call: Authorized) -> dict[str, Definition]:
    route, token = call.route, call.caller.token
    fields = {"route": route.name, "server": route.uri, "method": "tools/list", **token.principal.fields}
    await in_force.recorder.event("upstream", fields)
    hold = Hold(registry.budget, in_force.snapshot.limits, token.principal.owner, route.name)
    session = OwnSession(in_force.servers[route.name], call.opened.session, token, hold)
    texts = await session.list_all("tools/list", "tools")
    return await in_force.catalogues[route.name].observe(call.caller.scope, texts)
