"""The fourth decision: what the caller sends, in the body and in the headers that mirror it."""

from typing import Any

import orjson

from gateway import verdicts
from gateway.call import Call
from gateway.definitions import Definition
from gateway.inspection import Inspection
from gateway.lanes import by_size
from gateway.policy import Clearance
from gateway.protocol import jsontext, mirrors
from gateway.protocol.messages import TARGETS
from gateway.refusal import Refusal, UpstreamFault, bad_request

_NO_CLEARANCE = Clearance({}, "")


async def load_definition(call: Call, *, refresh: bool = False) -> None:
    """Looks the called tool up in the server's catalogue. Raises if it is withheld."""
    route = call.route
    catalogue = route.catalogue(call.scope)
    if refresh or catalogue.lacks(call.tool):
        route.pins.check_quarantine(call.tool)
        await catalogue.refresh(lambda: _fetch_catalogue(call), call.tool)
    call.live = catalogue.tools.get(call.tool)
    call.definition = route.pins.served(call.scope, call.tool, call.live)


async def _fetch_catalogue(call: Call) -> dict[str, Definition]:
    facts = {name: call.facts[name] for name in ("route", "server", "person", "issuer", "agent")}
    await call.setup.services.recorder.event("upstream", {**facts, "method": "tools/list"})
    texts = await call.route.upstream.list_all("tools/list", "tools", dict(call.session), call.token)
    return await call.route.pins.observe(call.scope, texts)


async def inspect(call: Call) -> tuple[bytes, dict[str, str]]:
    """The body to forward, and its mirrored headers."""
    message, permit, sent = call.message, call.permit, _sent_parameters(call)
    if call.modern and message.method == "tools/call" and _mirror_fault(call, sent):
        await load_definition(call, refresh=True)
        if refusal := _mirror_fault(call, sent):
            raise refusal
    if not message.raw:
        # The gateway releases no event id that holds a finding, so such a one would only carry data out.
        if call.quote(resumed := call.headers.get("last-event-id", "")) != resumed:
            raise bad_request("header.malformed", "the Last-Event-ID header is not an event's id")
        return b"", {}
    call.arguments = inspection = await scan(call, permit.arguments)
    declared = call.live.headers if call.live and message.method == "tools/call" else {}
    if unknown := sent and _undeclared(call, sent, declared):
        beside = call.setup.inspector.inspect(
            orjson.dumps(unknown), {}, "arguments", permit.arguments, call.seals
        )
        inspection.include(beside)
        unknown = orjson.loads(beside.wire)
    if inspection.original is not message.raw or call.token.text in " ".join(unknown.values()):
        raise Refusal("arguments.secret", "the request holds the caller's own token", for_model=True)
    if inspection.decision == "block":
        raise verdicts.blocked(inspection, permit.arguments, "arguments")

    body = jsontext.replace(inspection.wire, call.opened) if call.opened else inspection.wire
    params = message.params if body is message.raw else orjson.loads(body).get("params", {})
    if message.method == "tools/call":
        permit.check_arguments(params.get("arguments"), call.token.principal)
    return body, _mirrored(call, params, declared, unknown) if call.modern else {}


async def scan(call: Call, clearance: Clearance | None = None) -> Inspection:
    """Without a clearance, the request has been refused, and is scanned only for the record."""
    raw = call.token.secret.scrub(call.message.raw)
    work = (raw, call.message.value, "arguments", clearance or _NO_CLEARANCE, clearance and call.seals)
    return await by_size(len(raw), call.setup.inspector.inspect, *work)


def _sent_parameters(call: Call) -> dict[str, str]:
    """Legacy servers do not check these against the body, so a legacy request's are dropped."""
    if not call.modern or mirrors.PARAM not in " ".join(call.headers):
        return {}
    headers = call.headers.items()
    return {name: mirrors.decode(name, text) for name, text in headers if name.startswith(mirrors.PARAM)}


def _mirror_fault(call: Call, sent: dict[str, str]) -> Refusal | None:
    """A client may know the pinned definition or the server's present one, and must satisfy either."""
    known = [tool.headers for tool in (call.definition, call.live) if tool]
    if not known and sent and (fault := call.route.catalogue(call.scope).fault):
        reason = f"the Mcp-Param headers cannot be checked: {fault.reason}"
        return UpstreamFault("not_forwarded", reason, rule="upstream.catalogue")
    if not any(known):
        return None
    arguments = call.message.params.get("arguments")
    for declared in known:
        if name := mirrors.first_unequal(declared, sent, arguments):
            return mirrors.mismatch(f"the {name} header does not match its argument", "header.parameter")
    missing = [mirrors.first_missing(declared, sent, arguments) for declared in known]
    return (
        mirrors.mismatch(f"the {missing[0]} header is missing", "header.parameter") if all(missing) else None
    )


def _undeclared(call: Call, sent: dict[str, str], declared: mirrors.Declared) -> dict[str, str]:
    """These are passed on, as the protocol demands, but inspected: they could carry anything out."""
    pinned = call.definition.headers if call.definition else {}
    return {name: text for name, text in sent.items() if name not in declared and name not in pinned}


def _mirrored(call: Call, params: Any, declared: mirrors.Declared, unknown: dict[str, str]) -> dict[str, str]:
    """Built from the body as it is forwarded, so that no header keeps a value that was masked there."""
    method = call.message.method
    headers = {"Mcp-Method": mirrors.encode(method)}
    if method in TARGETS:
        headers["Mcp-Name"] = mirrors.encode(params[TARGETS[method]])
    if declared or unknown:
        values = mirrors.build(declared, params.get("arguments"))
        values |= {name: text for name, text in unknown.items() if name in call.headers}
        headers |= {name: mirrors.encode(text) for name, text in values.items()}
    return headers
