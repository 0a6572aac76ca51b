"""A call that waits for a person: its link, in the form that the client can use."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final

from msgspec import structs

from gateway import own_answers
from gateway.exchange.answers import Answer, refused
from gateway.exchange.values import Request
from gateway.identity.principal import Principal
from gateway.protocol.jsontext import encode, get, members
from gateway.protocol.messages import CAPABILITIES_KEY, Message
from gateway.refusal import Refusal
from gateway.shared import Shared, digest, key_of
from gateway.upstream.translation.sessions import MAY_NEED_INPUT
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
    exact = {name: it for name, it in members(members(message.raw)["params"]).items() if name in params}
    raw, value = encode(message.value | {"params": exact}), message.value | {"params": params}
    before = structs.replace(message, raw=raw, value=value, params=params)
    return structs.replace(request, message=before), rounds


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
            again: dict[str, Any] = {"resultType": "input_required"}
            again["requestState"] = f"{_WAITING}{rounds + 1}"
            # Once the person has acted, the next round may bring another link, so the client is asked anew.
            if not rounds:
                again["inputRequests"] = {"customs": {"method": "elicitation/create", "params": elicitation}}
            elif await _settles(link, registry):
                again["requestState"] = f"{_WAITING}0"
            return own_answers.result(message, again, modern)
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
