"""A call that waits for a person: its link, in the form that the client can use."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final

import orjson
from msgspec import structs

from gateway.exchange.answers import Answer, refused
from gateway.exchange.values import Request
from gateway.identity.principal import Principal
from gateway.protocol import jsontext
from gateway.protocol.jsontext import get
from gateway.protocol.messages import CAPABILITIES_KEY, JSON, Message
from gateway.refusal import Refusal
from gateway.shared import Shared, digest, key_of
from infra.state import StateUnavailable

if TYPE_CHECKING:
    from gateway.registry import Registry

URL_ELICITATION_REQUIRED: Final = -32042  # of 2025-11-25
# A client that waits asks again after each round. The official ones give up after ten.
ROUND_SECONDS, MAX_ROUNDS = 25, 8
POLL_SECONDS: Final = 0.5
MAX_WAITING: Final = 200  # in each worker; further clients get the link as text
GREETING_SECONDS: Final = 30 * 86400

_WAITING: Final = "customs-wait."  # and the round's number, as the request's state
_ROUND_TRIP: Final = ("requestState", "inputResponses")
MAY_NEED_INPUT: Final = ("tools/call", "prompts/get", "resources/read")
_places = asyncio.Semaphore(MAX_WAITING)


@dataclass(eq=False, kw_only=True)
class Link(Refusal):
    """A refusal that a person can lift at `url`. The reason is for the record, and does not hold it."""

    url: str
    invitation: str  # what the person is asked to do there
    waits: Callable[[], Awaitable[bool]] = field(repr=False)  # whether they have yet to
    for_model: bool = True
    advice_on: str | None = ""


def is_later_round(message: Message) -> bool:
    """Whether the call answers a server's request for input."""
    return any(name in message.params for name in _ROUND_TRIP)


def resume(request: Request) -> tuple[Request, int]:
    """The request as it was before its client began to wait, and how many rounds it has waited."""
    message, state = request.message, request.message.params.get("requestState")
    if not (isinstance(state, str) and state.startswith(_WAITING)):
        return request, 0
    rounds = int(state[-1]) if state[-1] in "0123456789" else MAX_ROUNDS
    if get(message.params, "inputResponses", "customs", "action") not in ("accept", None):
        rounds = MAX_ROUNDS  # the person would not open the link
    params = {name: value for name, value in message.params.items() if name not in _ROUND_TRIP}
    spans = jsontext.locate(message.raw, [("params", name) for name in params])
    exact = {path[1]: orjson.Fragment(message.raw[start:end]) for path, (start, end) in spans}
    raw, value = orjson.dumps(message.value | {"params": exact}), message.value | {"params": params}
    return structs.replace(
        request, message=structs.replace(message, raw=raw, value=value, params=params)
    ), rounds


def result(message: Message, value: dict[str, Any], modern: bool) -> Answer:
    """An answer of the gateway's own."""
    value = {"resultType": "complete", **value} if modern else value
    return Answer(
        200, orjson.dumps({"jsonrpc": "2.0", "id": message.id, "result": value}), {"Content-Type": JSON}
    )


def _opens_urls(capabilities: Any) -> bool:
    return isinstance(get(capabilities, "elicitation", "url"), dict)


def _greeting_key(principal: Principal) -> str:
    return key_of("greeting", principal.person, principal.owner, principal.agent)


async def note_greeting(shared: Shared, principal: Principal, initialize: Message) -> None:
    """Remembers whether an older client opens URLs, which it says only once."""
    opens = _opens_urls(initialize.params.get("capabilities")) or None
    with suppress(StateUnavailable):
        await shared.update(_greeting_key(principal), bool, lambda _: opens, GREETING_SECONDS)


async def answer(
    link: Link, message: Message, modern: bool, rounds: int, principal: Principal, registry: "Registry"
) -> Answer:
    """The link's reason must have been masked. For a client that is waiting, this waits a round."""
    elicitation = {"mode": "url", "url": link.url, "message": f"Customs: {link.invitation}."}
    reason = f"{link.reason}. Pass this link on to the person, and then repeat the same call: {link.url}"
    plain = replace(link, reason=reason, data={"url": link.url})
    with suppress(StateUnavailable):
        if not modern and message.expects_reply and await registry.shared.get(_greeting_key(principal), bool):
            data = {"elicitations": [elicitation | {"elicitationId": digest(link.url)}]}
            plain = replace(plain, code=URL_ELICITATION_REQUIRED, data=data, for_model=False)
        elif (
            modern
            and _opens_urls(message.meta.get(CAPABILITIES_KEY))
            and message.method in MAY_NEED_INPUT
            and rounds < MAX_ROUNDS
            and not _places.locked()
            and not is_later_round(message)  # its state is the server's, and cannot be ours too
        ):
            again: dict[str, Any] = {
                "resultType": "input_required",
                "requestState": f"{_WAITING}{rounds + 1}",
            }
            # Once the person has acted, the next round may bring another link, so the client is asked anew.
            if not rounds:
                again["inputRequests"] = {"customs": {"method": "elicitation/create", "params": elicitation}}
            elif await _settles(link, registry):
                again["requestState"] = f"{_WAITING}0"
            return result(message, again, modern)
    return refused(plain, message, modern)


async def _settles(link: Link, registry: "Registry") -> bool:
    """Waits for the person. The call is then decided afresh, when its client repeats it."""
    with suppress(TimeoutError):
        async with _places, asyncio.timeout(ROUND_SECONDS):
            while await link.waits():
                if registry.is_stopping:  # the next round goes to another replica
                    return False
                await asyncio.sleep(POLL_SECONDS)
            return True
    return False
