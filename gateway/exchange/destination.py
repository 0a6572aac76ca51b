"""Where a call's arguments are going: the place that they name, and what that tool may be given."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gateway.catalogue.definitions import Definition
from gateway.exchange.values import Authorized
from gateway.inspection.edits import edits_in
from gateway.inspection.places import places
from gateway.inspection.restoring import Restorer, Terms
from gateway.inspection.stand_ins import StandIns
from gateway.protocol.jsontext import get
from schemas.classes import PERSON_IN_PROSE


def stand_ins_for(call: Authorized, tool: Definition | None) -> tuple[StandIns, Restorer]:
    """Neither works anything out until a message holds something to mask or to restore."""
    stand_ins = StandIns(call.caller.seals, partial(_places, call, tool))
    return stand_ins, Restorer(stand_ins, partial(_terms, call, tool))


def _places(call: Authorized, tool: Definition | None) -> list[bytes]:
    message = call.request.message
    if message.method == "resources/read":
        return places(message.params, {"uri": "uri"}, {"uri"})
    arguments = message.params.get("arguments")
    if not tool or message.method != "tools/call" or not isinstance(arguments, dict):
        return []
    if (named := call.route.policy.place(tool.name)) is None:
        return places(arguments, *tool.naming_arguments)
    names = {name: tool.naming_arguments[0].get(name, name) for name in named if name in tool.inputs}
    return places(arguments, names, named[-1:])


def _terms(call: Authorized, tool: Definition | None) -> Terms:
    clearance, inputs = call.permit.arguments, tool.inputs if tool else {}
    schema = tool.value.get("inputSchema") if tool else None
    params = call.request.message.params
    encoding, texts = get(params, "arguments", "encoding"), set(_text_arguments(schema))
    results = call.permit.results
    shows_prose = (
        results.ruling("person", PERSON_IN_PROSE).action == "pass" != results.ruling("person").action
    )
    return Terms(
        shown={PERSON_IN_PROSE} if shows_prose else (),
        receives=clearance.receives,
        keeps={cls for cls, ruling in clearance.rulings.items() if ruling.action == "pseudonymize"},
        outbound=call.permit.outbound,
        takes_base64="base64" in str(inputs).lower() and ("encoding" not in inputs or encoding == "base64"),
        text_arguments=texts,
        edits=list(edits_in({"arguments": params.get("arguments")}, texts, ("params",))),
    )


def _text_arguments(schema: Any, name: str = "") -> Iterator[str]:
    """The names, at any depth, whose schema allows text and no number."""
    if isinstance(schema, dict):
        options = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else []
        types = str([schema.get("type"), *(get(option, "type") for option in options)])
        if "string" in types and "integer" not in types and "number" not in types:
            yield name
        for key, inner in schema.items():
            yield from _text_arguments(inner, key)
        for option in options:
            yield from _text_arguments(get(option, "items"))
            yield from _text_arguments(get(option, "properties"))
