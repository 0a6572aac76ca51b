"""Requests for approval. All of one person's are one record, so each change to them is atomic."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Final, Literal

from msgspec import Struct, structs

from gateway.approvals.memory import Allowed, Mark
from gateway.audit.recorder import Recorder
from gateway.refusal import Refusal
from gateway.shared import Shared, digest, key_of
from schemas.config import Config
from schemas.config.policy import MAX_APPROVAL_SECONDS
from schemas.errors import CustomsError

MAX_WAITING: Final = 20  # for each person
MAX_DENIED: Final = 200  # past this, the oldest denial is forgotten
MAX_ALLOWED: Final = 1000  # destinations, for each person
RECORDING_SECONDS: Final = 30  # for which a decision that is being recorded keeps others out
POLL_SECONDS: Final = 0.1

# `continuing`: it ran, and the server asked for input before it acted.
Status = Literal["waiting", "approved", "continuing", "denied"]


class Request(Struct, frozen=True):
    id: str
    digest: str  # of the person, the agent, the tool, the arguments, and who must decide
    call: str  # the first that was held
    issuer: str
    person: str
    name: str
    unattended: bool
    agent: str
    route: str
    tool: str
    why: str
    groups: tuple[str, ...]  # none: the person decides
    mark: Mark | None
    time: float
    expires: float
    status: Status = "waiting"
    by: str = ""
    reason: str = ""
    recording_until: float = 0
    next_round: str = ""  # while it is continuing: a digest of the state that the server gave


class Unknown(Struct, frozen=True):
    """A destination that is not known."""

    text: str
    fingerprint: str = ""  # under which the person may allow it; empty if it cannot be read
    hint: str = ""


class Details(Struct, frozen=True):
    """What an approver reads. Secrets are masked, and all else is as the server would get it."""

    arguments: str
    unknown: tuple[Unknown, ...] = ()


class NotWaiting(CustomsError):
    """The request has been decided, or has expired."""


def _key(person: str) -> str:
    return key_of("approvals", person, "all")


def _index_keys(names: Iterable[str], groups: Iterable[str]) -> list[str]:
    """For someone who answers for a machine, or a group: the records that have asked them, and until when."""
    deciders = [*(("name", name.casefold()) for name in names), *(("group", group) for group in groups)]
    return [f"asked/{digest(*decider)}" for decider in deciders]


class Requests:
    def __init__(self, config: Config, shared: Shared, recorder: Recorder) -> None:
        self._config, self._shared, self._recorder = config, shared, recorder

    def url(self, request: Request) -> str:
        return f"{self._config.base_url}/me/approvals/{request.id}"

    async def all(self, person: str | None = None) -> list[Request]:
        prefix = "approvals/" if person is None else key_of("approvals", person)
        return self._live((await self._shared.scan(prefix, list[Request])).values())

    async def around(self, person: str, names: Iterable[str], groups: Iterable[str]) -> list[Request]:
        """A person's requests, and those of whoever has lately asked one of these names or groups."""
        indexes = await self._shared.get_all(_index_keys(names, groups), dict[str, float])
        now, keys = self._shared.clock.time(), {_key(person)}
        keys |= {key for index in indexes.values() for key, until in index.items() if until > now}
        return self._live((await self._shared.get_all(list(keys), list[Request])).values())

    async def find(self, request_id: str, person: str | None = None) -> Request | None:
        return next((each for each in await self.all(person) if each.id == request_id), None)

    async def details(self, request: Request) -> Details | None:
        return await self._shared.get(key_of("arguments", request.person, request.digest), Details)

    async def claim(self, new: Request, this_round: str | None, must_wait: bool) -> Request | None:
        """The request that stands for this call, which is `new` if there was none and it must wait.

        One that is approved is spent as it is returned, so that only one of any racing calls gets it.
        One that waits for a call that no longer must is withdrawn, or approving it would run the call again.
        """
        found: Request | None = None

        def claimed(held: list[Request]) -> list[Request]:
            nonlocal found
            others = [each for each in held if each.digest != new.digest]
            found = next((each for each in held if each.digest == new.digest), None)
            if found and found.status == "continuing" and found.next_round != this_round:
                found = None
            if found and found.status == "waiting" and not must_wait:
                found = None
            if found:
                return others if found.status in ("approved", "continuing") else held
            if not must_wait:
                return others
            found = new
            if sum(each.status == "waiting" for each in held) >= MAX_WAITING:
                reason = f"{MAX_WAITING} of this person's calls wait for approval already; they decide first"
                raise Refusal("limit.approvals", reason, for_model=True, advice_on="")
            forgotten = [each for each in others if each.status == "denied"][:-MAX_DENIED]
            return [*(each for each in others if each not in forgotten), new]

        await self._change(new.person, claimed)
        return found

    async def describe(self, request: Request, details: Details) -> None:
        """Makes the request ready for those who decide it."""
        now, key = self._shared.clock.time(), _key(request.person)
        last = 2 * request.expires - request.time  # a decision at the last moment stands as long again

        def extended(index: dict[str, float] | None) -> dict[str, float]:
            live = {each: until for each, until in (index or {}).items() if until > now}
            return live | {key: max(last, live.get(key, 0))}

        for index in _index_keys([request.person] if request.unattended else [], request.groups):
            await self._shared.update(index, dict[str, float], extended, 2 * MAX_APPROVAL_SECONDS)
        await self._shared.put(
            key_of("arguments", request.person, request.digest), details, request.expires - now
        )

    async def keep_for_next_round(self, spent: Request, next_round: str) -> None:
        again = structs.replace(spent, status="continuing", next_round=next_round)
        await self._change(
            spent.person, lambda held: [*(it for it in held if it.digest != spent.digest), again]
        )

    async def decide(self, request: Request, approve: bool, by: str, reason: str = "") -> bool:
        """Records the decision, and then makes it. `reason` must have been masked. Raises `NotWaiting`.

        False if they had made this very decision already, as with a double click.
        """
        while request.status == "waiting":
            now = self._shared.clock.time()
            recording = structs.replace(request, recording_until=now + RECORDING_SECONDS)
            if request.recording_until <= now and await self._swap(request, recording):
                break
            await asyncio.sleep(POLL_SECONDS)
            if not (current := await self.find(request.id, request.person)):
                raise NotWaiting(f"the request {request.id} has run, or has expired")
            request = current
        else:
            if (request.by, request.status != "denied") == (by, approve):
                return False
            raise NotWaiting(f"the request {request.id} has been decided already")
        try:
            action, about = "approve_call" if approve else "deny_call", {"call": request.call}
            await self._record(action, by, request.person, about, request, reason=reason)
        except CustomsError:
            await self._swap(recording, request)
            raise
        life = request.expires - request.time  # the agent gets as long again to use it
        decided = structs.replace(request, status="approved" if approve else "denied", by=by, reason=reason)
        if not await self._swap(recording, structs.replace(decided, expires=now + life)):
            raise NotWaiting(f"the request {request.id} has expired")
        return True

    async def allowed(self, person: str) -> dict[str, Allowed]:
        """By fingerprint."""
        found = await self._shared.scan(prefix := key_of("allowed", person), Allowed)
        return {key.removeprefix(prefix): allowed for key, allowed in found.items()}

    async def allow(self, request: Request, destinations: Sequence[Unknown], by: str) -> None:
        room = MAX_ALLOWED - len(await self.allowed(request.person))
        for each in destinations[:room]:
            await self._record(
                "allow_destination", by, request.person, {"destination": each.fingerprint}, request
            )
            allowed = Allowed(request.issuer, request.person, each.hint, self._shared.clock.time())
            await self._shared.put(key_of("allowed", request.person) + each.fingerprint, allowed)

    async def forget(self, person: str, fingerprint: str, by: str) -> None:
        await self._record("forget_destination", by, person, {"destination": fingerprint})
        await self._shared.take(key_of("allowed", person) + fingerprint, Allowed)

    async def _swap(self, old: Request, new: Request) -> bool:
        before = await self._change(old.person, lambda held: [new if each == old else each for each in held])
        return old in before

    async def _change(self, person: str, change: Callable[[list[Request]], list[Request]]) -> list[Request]:
        """Gives the requests as they were."""
        before, _ = await self._shared.update(
            _key(person), list[Request], lambda held: change(self._live([held])) or None, MAX_APPROVAL_SECONDS
        )
        return self._live([before])

    def _live(self, records: Iterable[list[Request] | None]) -> list[Request]:
        now = self._shared.clock.time()
        return sorted(
            (it for held in records for it in held or () if it.expires > now), key=lambda it: it.time
        )

    async def _record(
        self,
        action: str,
        by: str,
        person: str,
        detail: dict[str, str],
        about: Request | None = None,
        **more: str,
    ) -> None:
        fields = {"rule": f"action.{action}", "person": by, "detail": {"person": person, **detail}, **more}
        if about:
            fields |= {"approval": about.id, "agent": about.agent, "route": about.route, "target": about.tool}
        await self._recorder.event("action", fields)
