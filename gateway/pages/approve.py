"""The pages on which a person decides a held call, and takes back a destination."""

import json
from collections.abc import Iterator
from typing import Any, Final

from aiohttp import web

from gateway.approvals.memory import Allowed
from gateway.approvals.requests import NotWaiting, Request
from gateway.pages.visit import Visit, Visitor
from infra.http import Problem, redirect

MAX_REASON_CHARACTERS: Final = 500
MAX_FIELDS, MAX_PATH_CHARACTERS = 1000, 500  # past either, the arguments are shown as their JSON


class _Number(str):
    """A number, in the very digits that the agent sent."""


def is_theirs(visitor: Visitor, request: Request) -> bool:
    if request.unattended:
        return request.person.casefold() in (visitor.person.casefold(), visitor.email)
    return visitor.is_(request.issuer, request.person)


def may_decide(visitor: Visitor, request: Request) -> bool:
    if not request.groups:
        return is_theirs(visitor, request)
    is_requester = is_theirs(visitor, request) or request.person.casefold() in (
        visitor.person.casefold(),
        visitor.name.casefold(),
    )
    return not is_requester and not visitor.groups.isdisjoint(request.groups)


async def waiting_for(visit: Visit) -> list[Request]:
    found = await _around(visit)
    return [each for each in found if each.status == "waiting" and may_decide(visit.who, each)]


async def show(visit: Visit, request_id: str) -> web.Response:
    request = await _request(visit, request_id)
    details = await visit.in_force.requests.details(request) if request.status == "waiting" else None
    if not details:
        return visit.say(*_outcome(request))
    return visit.page(
        "approval",
        request=request,
        fields=_laid_out(details.arguments),
        unknown=details.unknown,
        may_decide=may_decide(visit.who, request),
        may_allow=_may_allow(request),
    )


async def decide(visit: Visit, request_id: str) -> web.Response:
    request, requests, who = await _request(visit, request_id), visit.in_force.requests, visit.who
    if not may_decide(who, request):
        raise Problem(
            403, "Someone else must decide", f"They must be in the group {' or '.join(request.groups)}."
        )
    if (decision := visit.form.get("decision")) not in ("approve", "deny"):
        raise Problem(400, "Nothing was decided", "Choose Approve or Deny.")
    details = await requests.details(request)
    reason = " ".join(
        visit.in_force.snapshot.inspector.excerpt(visit.form.get("reason", ""), advice=True).split()
    )
    try:
        is_new = await requests.decide(
            request, decision == "approve", who.person, reason[:MAX_REASON_CHARACTERS]
        )
    except NotWaiting:
        return visit.say("This call has been decided already", "Nothing was changed.", 409)
    if decision == "deny":
        return visit.say("Denied", "The call will not run, and the agent is told why.")
    if is_new and details and _may_allow(request):
        chosen = [
            each for each in details.unknown if each.fingerprint and f"allow-{each.fingerprint}" in visit.form
        ]
        await requests.allow(request, chosen, who.person)
    return visit.say("Approved", "The call runs once, when the agent repeats it. You can close this page.")


async def own_destinations(visit: Visit) -> dict[str, Allowed]:
    found = await visit.in_force.requests.allowed(visit.who.person)
    return {fingerprint: it for fingerprint, it in found.items() if visit.who.is_(it.issuer, it.person)}


async def forget(visit: Visit) -> web.Response:
    if (fingerprint := visit.form.get("destination", "")) in await own_destinations(visit):
        await visit.in_force.requests.forget(visit.who.person, fingerprint, visit.who.person)
    return redirect(visit.home)


def _may_allow(request: Request) -> bool:
    """Only people allow destinations, and only for their own agents."""
    return not request.groups and not request.unattended


async def _around(visit: Visit) -> list[Request]:
    return await visit.in_force.requests.around(
        visit.who.person, (visit.who.person, visit.who.email), visit.who.groups
    )


async def _request(visit: Visit, request_id: str) -> Request:
    request = next((each for each in await _around(visit) if each.id == request_id), None)
    if not (request and (is_theirs(visit.who, request) or may_decide(visit.who, request))):
        raise Problem(
            403,
            "There is nothing here for you to decide",
            "The call is someone else's, has run, or has expired.",
        )
    return request


def _outcome(request: Request) -> tuple[str, str]:
    if request.status == "waiting":
        return "This call is not ready", "Reload the page, or have the agent repeat the call."
    return "Denied" if request.status == "denied" else "Approved", f"{request.by} has decided this call."


def _laid_out(text: str) -> list[tuple[str, str, bool]]:
    """Each field repeats its path, so without the limits a call could fill the memory with its page."""
    arguments = json.loads(text, parse_int=_Number, parse_float=_Number)
    fields: list[tuple[str, str, bool]] = []
    for field in _fields(arguments, "") if arguments else ():
        if len(fields) == MAX_FIELDS or len(field[0]) > MAX_PATH_CHARACTERS:
            return [("All of them, as JSON", text, True)]
        fields.append(field)
    return fields


def _fields(value: Any, path: str) -> Iterator[tuple[str, str, bool]]:
    """Each value with its path, and whether it is text."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            name = key if key.isidentifier() else json.dumps(key, ensure_ascii=False)
            yield from _fields(item, f"{path}.{name}" if path else name)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _fields(item, f"{path}[{index}]")
    else:
        yield path, value if isinstance(value, str) else json.dumps(value), type(value) is str
