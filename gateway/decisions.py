"""The six decisions, in order, and the one place where a call that stops short is recorded and answered."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway import arguments, verdicts
from gateway.authorization import authorize, reauthorize
from gateway.call import Call
from gateway.identity.verifier import require_person
from gateway.intake import admit, check_headers, check_json, read_body
from gateway.lanes import by_size
from gateway.protocol import messages, revisions, sse
from gateway.refusal import INTERNAL_ERROR, Refusal
from gateway.relay import CallerLeft, Relay
from gateway.responses import error_response, unrecordable
from schemas.errors import Unrecordable
from schemas.events import Outcome

logger = logging.getLogger(__name__)


async def decide(call: Call, request: web.BaseRequest, relay: Relay) -> web.StreamResponse:
    # The token is read first only so that a refusal at the first step is recorded under its person.
    bad_token = await _verify_token(call)

    call.step = "version"
    await _check_version(call, request, bad_token)

    call.step = "identity"
    if bad_token:
        raise bad_token
    require_person(call.token.principal)

    call.step = "authorization"
    await authorize(call)

    call.step = "arguments"
    body, headers = await arguments.inspect(call)

    call.step = "audit"
    await _record_request(call)

    call.step = "results"
    return await relay.forward(body, headers)


async def _verify_token(call: Call) -> Refusal | None:
    try:
        call.identify(
            await call.setup.verifier.verify(call.headers.get("authorization"), call.route.audiences)
        )
    except Refusal as refusal:
        return refusal
    return None


async def _check_version(call: Call, request: web.BaseRequest, bad_token: Refusal | None) -> None:
    setup, settings = call.setup, call.route.settings
    unreadable = None
    if request.method == "POST":
        try:
            raw = await read_body(request, setup.limits, bad_token)
            call.message = await by_size(len(raw), messages.parse, raw, setup.limits.depth)
        except Refusal as refusal:
            unreadable = refusal
    check_headers(request, call.headers, setup)
    if unreadable:
        raise unreadable
    if call.verified:
        admit(request, setup)
    if call.message.raw:
        check_json(call.headers)
    call.modern = revisions.check(call.message, call.headers, settings.legacy)
    revisions.check_method(call.message, call.modern, settings.methods)
    if version := call.headers.get("mcp-protocol-version"):
        call.session["mcp-protocol-version"] = version


def _record_request(call: Call) -> Awaitable[Any]:
    fields = verdicts.describe(call) | {"decision": "pass", "grant": call.permit.key}
    if labels := call.route.policy.labels(call.message.method, call.message.target):
        fields["labels"] = labels
    if call.arguments:
        fields |= verdicts.of_inspection(call, call.arguments, call.permit.arguments, "arguments")
    return call.record("call", fields, call.arguments)


async def serve(call: Call, request: web.BaseRequest) -> web.StreamResponse:
    """However the call ends, it has a closing event before the caller has an answer."""
    relay = Relay(call, request, reauthorize)
    try:
        return await decide(call, request, relay)
    except Refusal as raised:
        refusal = raised
    except Unrecordable:
        refusal = unrecordable()
    except (asyncio.CancelledError, CallerLeft):
        _record_abandonment(call)
        raise asyncio.CancelledError from None
    except Exception:
        logger.exception("a call failed inside the gateway")
        refusal = Refusal("gateway.fault", "the gateway failed; see its log", status=500, code=INTERNAL_ERROR)
    if not await asyncio.shield(_record_refusal(call, refusal, relay)):
        refusal = unrecordable()
    response = error_response(
        call.setup.site, call.route.name, refusal, relay.headers, call.message, call.modern
    )
    if relay.stream:
        return await relay.finish(sse.message(bytes(response.body)) if call.message.expects_reply else b"")  # type: ignore[arg-type]
    return response


def _needs_event(call: Call, rule: str) -> bool:
    recorder = call.setup.services.recorder
    return not call.closed and (call.verified or recorder.admits_anonymous(call.route.name, rule))


def _record_abandonment(call: Call) -> None:
    if _needs_event(call, rule := "request.abandoned"):
        reason = "the gateway stopped" if call.setup.services.stopping else "the caller disconnected"
        first = {} if call.has_events else verdicts.describe(call) | {"decision": "block", "rule": rule}
        outcome: Outcome = "cancelled" if call.forwarded else "not_forwarded"
        call.close(outcome, 499, {"decision": "pass", "reason": reason, **first})


async def _record_refusal(call: Call, refusal: Refusal, relay: Relay) -> bool:
    fields, inspection = {}, relay.withheld
    if not call.has_events:
        fields, inspection = verdicts.describe(call), call.arguments
        if call.verified and call.message.raw and not inspection:
            with suppress(Refusal):
                inspection = await arguments.scan(call)
        if hasattr(call, "permit"):
            fields["grant"] = call.permit.key
    fields |= verdicts.of_refusal(call, refusal, inspection)
    if not _needs_event(call, refusal.rule):
        return True
    outcome = (refusal.outcome or "cancelled") if call.forwarded else "not_forwarded"
    try:
        await call.close(outcome, 200 if relay.stream else refusal.status, fields, inspection)
    except Unrecordable:
        return False
    return True
