"""Holds a call until a person approves it. The relay asks before it forwards, and before each release."""

import json
import math
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

import orjson

from detectors import splice
from gateway import links, threads
from gateway.approvals.containment import ContainedCall, Danger
from gateway.approvals.destinations import Destination
from gateway.approvals.holds import needs
from gateway.approvals.requests import Details, Request, Unknown
from gateway.audit.call import CallRecord
from gateway.exchange.release import Release
from gateway.exchange.results import Verdict
from gateway.exchange.values import Cleared
from gateway.protocol import jsontext
from gateway.refusal import Refusal
from gateway.shared import digest
from gateway.upstream.translation.sessions import MAY_NEED_INPUT
from schemas.config.policy import Approval

if TYPE_CHECKING:
    from gateway.registry import InForce

MAX_HELD_BYTES: Final = 1024 * 1024  # more than anyone could read before approving


class Guard:
    """Made only for a call whose grant has an `approval`, or whose agent is contained."""

    def __init__(self, in_force: "InForce", cleared: Cleared, record: CallRecord, is_contained: bool) -> None:
        self._in_force, self._cleared, self._record = in_force, cleared, record
        self._message, self._principal = cleared.call.request.message, cleared.call.caller.token.principal
        self._contained = ContainedCall(in_force, cleared) if is_contained else None
        self._spent: Request | None = None  # the approval under which the call runs

    @classmethod
    async def admitting(cls, in_force: "InForce", cleared: Cleared, record: CallRecord) -> "Guard | None":
        """Returns if the call may be forwarded now, with its guard if it needs one."""
        is_contained = in_force.snapshot.holds.is_contained(cleared.call.caller.token.principal)
        if not (is_contained or cleared.call.permit.approvals):
            return None
        guard = cls(in_force, cleared, record, is_contained)
        if guard._message.method == "tools/call" or (is_contained and guard._message.params):
            await guard._admit()
        return guard

    async def before_release(self, released: Release) -> None:
        """Whatever this stores is on every replica before the agent gets the message."""
        verdicts = [each for each in released.verdicts if isinstance(each, Verdict) and each.has_content]
        if self._spent and verdicts and verdicts[-1].outcome == "input_required":
            state = jsontext.get(
                jsontext.parse_tolerantly(verdicts[-1].inspection.wire), "result", "requestState"
            )
            await self._in_force.requests.keep_for_next_round(self._spent, digest(state))
        if self._contained:
            await self._contained.note_release(verdicts, released.refusal, self._record)

    async def _admit(self) -> None:
        body, permit = self._cleared.body, self._cleared.call.permit
        # As the server would get them, with stand-ins restored.
        params = self._message.params if body is self._message.raw else orjson.loads(body)["params"]
        arguments, method = params.get("arguments"), self._message.method
        risk = await self._contained.risk(params) if self._contained else None
        if self._contained and (risk or method == "tools/call"):
            self._record.note(contained=True)
        danger = await self._contained.danger(risk) if self._contained and risk else None
        if method not in MAY_NEED_INPUT:  # no client would wait for a person
            if danger:
                reason = f"the request is refused, since {danger.why}"
                raise Refusal("destination.unknown", reason, advice_on="", withheld=self._cleared.inspection)
        elif asked := permit.approval(arguments) if permit.approvals and method == "tools/call" else None:
            why = f"the policy says so ({asked[1]})" + (f"; and {danger.why}" if danger else "")
            await self._hold(asked[0], why, danger)
        elif danger:
            await self._hold(Approval(), danger.why, danger)
        elif (
            risk and len(body) <= MAX_HELD_BYTES and await self._in_force.requests.all(self._principal.person)
        ):
            # It may have been held before its destination was known, or its mark ended. A decision stands.
            await self._claim(self._new_request(Approval(), "", None), must_wait=False)
        if self._contained:
            await self._contained.note_sending(arguments)

    async def _hold(self, asked: Approval, why: str, danger: Danger | None) -> None:
        """Raises, unless this very call has been approved and has not run."""
        requests, size, withheld = self._in_force.requests, len(self._cleared.body), self._cleared.inspection
        if size > MAX_HELD_BYTES:
            reason = f"the call needs approval, and a person can be shown at most {MAX_HELD_BYTES} bytes"
            raise Refusal("limit.approval_bytes", reason, for_model=True, withheld=withheld)
        new = self._new_request(asked, why, danger)
        if not (request := await self._claim(new, must_wait=True)):
            return
        if request is new or not await requests.details(request):
            details = await threads.run(
                self._principal.owner, size, self._details, danger.unknown if danger else ()
            )
            await requests.describe(request, details)

        async def waits() -> bool:
            current = await requests.find(request.id, request.person)
            return current is not None and current.status == "waiting"

        raise links.Link(
            "approval.required",
            f"the call waits for approval by {needs(asked)}: {why}",
            url=requests.url(request),
            invitation=f"{request.tool} waits for approval by {needs(asked) if asked.groups else 'you'}",
            waits=waits,
            withheld=withheld,
        )

    async def _claim(self, new: Request, must_wait: bool) -> Request | None:
        """The request, if it waits. Spends an approval, and raises for a denial."""
        message, withheld = self._message, self._cleared.inspection
        this_round = digest(message.params.get("requestState")) if links.is_later_round(message) else None
        if not (request := await self._in_force.requests.claim(new, this_round, must_wait)):
            return None
        self._record.note(approval=request.id)
        if request.status == "denied":
            reason = f"a person denied this call{request.reason and ': '}{request.reason}. Do not repeat it"
            raise Refusal("approval.denied", reason, for_model=True, advice_on="", withheld=withheld)
        if request.status == "waiting":
            return request
        self._spent = request
        self._record.note(approved_by=request.by, rule="approval.granted", reason=f"approved by {request.by}")
        return None

    def _new_request(self, asked: Approval, why: str, danger: Danger | None) -> Request:
        principal, route, tool = self._principal, self._cleared.call.route, self._message.target
        arguments = json.loads(self._arguments(), parse_float=_exact) or {}
        terms = [principal.agent, route.name, route.settings.server, self._message.method, tool]
        terms += [asked.groups, arguments]
        return Request(
            id=secrets.token_hex(8),
            digest=self._in_force.snapshot.holds.fingerprint(principal, json.dumps(terms, sort_keys=True)),
            call=self._record.id,
            issuer=principal.issuer,
            person=principal.person,
            name=principal.name,
            unattended=principal.unattended,
            agent=principal.agent,
            route=route.name,
            tool=route.inspector.excerpt(tool),
            why=why,
            groups=tuple(asked.groups),
            mark=danger.mark if danger else None,
            time=(now := self._in_force.shared.clock.time()),
            expires=now + asked.seconds,
        )

    def _arguments(self) -> bytes:
        """Their exact text, as the server would get it. A read has only its URI."""
        body, has_arguments = self._cleared.body, "arguments" in self._message.params
        if self._message.method == "resources/read" and "uri" in self._message.params:
            return b'{"uri":%s}' % jsontext.text_at(body, ("params", "uri"))
        return jsontext.text_at(body, ("params", "arguments")) if has_arguments else b"{}"

    def _details(self, unknown: Sequence[Destination]) -> Details:
        return Details(
            self._without_secrets(self._arguments()), tuple(dict.fromkeys(map(self._shown, unknown)))
        )

    def _shown(self, destination: Destination) -> Unknown:
        text = destination.broadly.strip("/") if destination.kind == "url" else destination.text
        text = orjson.loads(self._without_secrets(orjson.dumps(text)))
        if destination.kind == "unreadable":
            return Unknown(text)
        ending = text[text.rfind("@") :] if destination.kind == "address" else text[4:][-4:]
        fingerprint = self._in_force.snapshot.holds.fingerprint(self._principal, destination.broadly)
        return Unknown(text, fingerprint, text if destination.kind == "url" else f"{text[:2]}…{ending}")

    def _without_secrets(self, raw: bytes) -> str:
        found = self._cleared.call.route.inspector.scanner.scan_json(raw, "arguments")
        found += self._cleared.echoes.find(raw) if self._cleared.echoes else ()
        text = splice(raw, [it for it in found if it.cls == "secret" and not it.sample])
        return text.decode(errors="replace")


def _exact(number: str) -> tuple[float, str, str]:
    """Stands for a fraction with all of its digits, and for nothing else, since JSON has no NaN."""
    digits, _, exponent = number.lower().partition("e")
    return math.nan, digits.rstrip("0") if "." in digits else digits, exponent
