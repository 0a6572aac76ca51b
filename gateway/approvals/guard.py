"""Watches one call: holds it for a person, and remembers what a contained agent reads and sends."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

import orjson

from detectors import marker, splice
from gateway import links, threads
from gateway.approvals import destinations
from gateway.approvals.destinations import MAX_VALUES, Destination
from gateway.approvals.holds import needs
from gateway.approvals.memory import Mark
from gateway.approvals.requests import Details, Request, Unknown
from gateway.audit.call import CallRecord
from gateway.exchange.release import Release
from gateway.exchange.results import Verdict
from gateway.exchange.values import Cleared
from gateway.protocol import jsontext
from gateway.protocol.jsontext import get
from gateway.protocol.messages import STREAM
from gateway.refusal import Refusal, UpstreamFault
from schemas.config.policy import Approval

if TYPE_CHECKING:
    from gateway.registry import InForce

MAX_HELD_BYTES: Final = 1024 * 1024  # more than anyone could read before approving
MAX_LEARNT_BYTES: Final = 1024 * 1024  # of a result from which destinations are learnt

_BY_THE_PERSON: Final = Approval()
_WRITES: Final = re.compile(
    r"(?<![a-z])(?i:add|append|create|edit|import|insert|put|register|remember|save|set|store|update|upsert"
    r"|write)(?![a-z])"
)


class Guard:
    """Made only for a call whose grant has an `approval`, or whose agent is contained."""

    def __init__(self, in_force: "InForce", cleared: Cleared, record: CallRecord, is_contained: bool) -> None:
        self._in_force, self._cleared, self._record, self._is_contained = (
            in_force,
            cleared,
            record,
            is_contained,
        )
        self._call = call = cleared.call
        self._message, self._principal = call.request.message, call.caller.token.principal
        self._holds, self._memory = in_force.snapshot.holds, in_force.memory
        self._target = call.opened.tool or self._message.target
        self._labels = call.route.policy.labels(
            "tools/call" if call.opened.tool else self._message.method, self._target
        )
        self._spent: Request | None = None

    @classmethod
    async def admitting(cls, in_force: "InForce", cleared: Cleared, record: CallRecord) -> "Guard | None":
        """Returns if the call may be forwarded now, with its guard if it needs one."""
        is_contained = in_force.snapshot.holds.is_contained(cleared.call.caller.token.principal)
        if not (is_contained or cleared.call.permit.approvals):
            return None
        guard = cls(in_force, cleared, record, is_contained)
        if cleared.call.request.message.method == "tools/call":
            await guard._admit()
        return guard

    @cached_property
    def _arguments(self) -> Any:
        """As the server would get them, with stand-ins restored."""
        body = self._cleared.body
        params = self._message.params if body is self._message.raw else orjson.loads(body).get("params", {})
        return params.get("arguments")

    async def _admit(self) -> None:
        size, mark, unknown = len(self._cleared.body), None, list[Destination]()
        asked, key = (self._call.permit.approvals and self._call.permit.approval(self._arguments)) or (
            None,
            "",
        )
        why = key and f"the policy says so ({key})"
        if self._is_contained and ("outbound" in self._labels or "destructive" in self._labels):
            policy, definition = self._call.route.policy, self._cleared.definition
            schema = definition and get(definition.value, "inputSchema")
            risk = await threads.run(
                self._principal.owner, size, self._holds.risk, policy, self._target, self._arguments, schema
            )
            if risk and (mark := await self._memory.mark_of(self._principal)):
                unknown = await self._memory.unknown(self._holds, self._principal, risk.unlisted)
                if unknown or risk.is_certain:
                    contained = f"its agent has read untrusted content from {mark.source}, and {risk.why}"
                    asked, why = asked or _BY_THE_PERSON, f"{why}; and {contained}" if why else contained
        if asked:
            await self._hold(asked, why, mark, unknown)
        if self._is_contained and self._holds.learns and await self._could_plant():
            values = await threads.run(self._principal.owner, size, destinations.mentioned, self._arguments)
            await self._memory.note_sent(self._holds, self._principal, values)

    async def _could_plant(self) -> bool:
        """Whether a marked agent may be storing a value that a trusted tool would later give back."""
        labels, definition, inspection = self._labels, self._cleared.definition, self._cleared.inspection
        # Untrusted reads and unlabelled calls must cost no query, unless something about them is suspect.
        if not labels or "untrusted" in labels:
            holds_address = (inspection and inspection.classes) or (
                not labels and b"://" in self._cleared.body
            )
            if not (
                holds_address or (_WRITES.search(self._target) and self._memory.seems_marked(self._principal))
            ):
                return False
            if definition and get(definition.value, "annotations", "readOnlyHint") is True:
                return False
        return await self._memory.mark_of(self._principal) is not None

    async def _hold(
        self, asked: Approval, why: str, mark: Mark | None, unknown: Sequence[Destination]
    ) -> None:
        """Raises, unless this very call has been approved and has not run."""
        principal, route, requests = self._principal, self._call.route, self._in_force.requests
        withheld, now = self._cleared.inspection, self._in_force.shared.clock.time()
        if len(self._cleared.body) > MAX_HELD_BYTES:
            reason = (
                f"the call needs approval, and is over the {MAX_HELD_BYTES} bytes that can be shown for it"
            )
            raise Refusal("limit.approval_bytes", reason, for_model=True, withheld=withheld)
        # The standard parser keeps large integers exact.
        exact = json.dumps(json.loads(self._cleared.body)["params"].get("arguments") or {}, sort_keys=True)
        terms = [principal.agent, route.name, str(route.settings.upstream), self._target, asked.groups, exact]
        new = Request(
            secrets.token_hex(8),
            self._holds.fingerprint(principal, json.dumps(terms)),
            self._record.id,
            principal.issuer,
            principal.person,
            principal.name,
            principal.unattended,
            principal.agent,
            route.name,
            route.inspector.excerpt(self._target),
            why,
            tuple(asked.groups),
            mark,
            now,
            now + asked.seconds,
        )
        request = await requests.claim(new, links.is_later_round(self._message))
        self._record.note(approval=request.id)
        if request.status == "denied":
            reason = f"a person denied this call{request.reason and ': '}{request.reason}. Do not repeat it"
            raise Refusal("approval.denied", reason, for_model=True, advice_on="", withheld=withheld)
        if request.status != "waiting":
            self._spent = request
            self._record.note(
                approved_by=request.by, rule="approval.granted", reason=f"approved by {request.by}"
            )
            return
        if request is new or not await requests.details(request):
            await requests.describe(
                request, await threads.run(self._principal.owner, len(exact), self._details, unknown)
            )

        async def waits() -> bool:
            current = await requests.find(request.id, request.person)
            return current is not None and current.status == "waiting"

        reason, ask = (
            f"the call waits for approval by {needs(asked)}: {why}",
            f"approve or deny {request.tool}",
        )
        raise links.Link(
            "approval.required",
            reason,
            url=requests.url(request),
            invitation=ask,
            waits=waits,
            withheld=withheld,
        )

    def _details(self, unknown: Sequence[Destination]) -> Details:
        def without_secrets(raw: bytes) -> str:
            found = self._call.route.inspector.scanner.scan_json(raw, "arguments")
            text = splice(raw, [(it, marker(it.cls)) for it in found if it.cls == "secret" and not it.sample])
            for hidden in (each for each in self._cleared.restored if each.cls == "secret"):
                text = text.replace(orjson.dumps(hidden.text)[1:-1], marker("secret").encode())
            return text.decode(errors="replace")

        def shown(it: Destination) -> Unknown:
            text = it.broadly.strip("/") if it.kind == "url" else it.text
            text = orjson.loads(without_secrets(orjson.dumps(text)))
            if it.kind == "unreadable":
                return Unknown(text)
            hint = (
                text
                if it.kind == "url"
                else f"{text[:2]}…{text[text.find('@') :] if '@' in text else text[2:][-4:]}"
            )
            return Unknown(text, self._holds.fingerprint(self._principal, it.broadly), hint)

        has_arguments = "arguments" in self._message.params
        arguments = jsontext.text_at(self._cleared.body, ("params", "arguments")) if has_arguments else b"{}"
        return Details(without_secrets(arguments), tuple(dict.fromkeys(map(shown, unknown))))

    async def before_release(self, released: Release) -> None:
        """Whatever this stores is on every replica before the agent gets the message."""
        verdicts = [each for each in released.verdicts if isinstance(each, Verdict) and each.has_content]
        if self._spent and any(each.outcome == "input_required" for each in verdicts):
            await self._in_force.requests.keep_for_next_round(self._spent)
        if not self._is_contained:
            return
        refusal = released.refusal
        quotes = refusal is not None and (isinstance(refusal, UpstreamFault) or bool(refusal.attachment))
        found = [each.inspection for each in verdicts] + ([refusal.withheld] if refusal and quotes else [])
        if any(it and "injection" in it.classes for it in found) or (found and self._is_untrusted(verdicts)):
            source = f"{self._call.route.name}/{self._record.target or self._message.method}"
            seconds = self._in_force.snapshot.config.alerts.memory_seconds
            await self._memory.mark(self._principal, source, self._record.id, seconds)
        elif "private" in self._labels and self._holds.learns:
            for raw in (each.inspection.original for each in verdicts if each.outcome == "ok"):
                if len(raw) <= MAX_LEARNT_BYTES:
                    values = await threads.run(self._principal.owner, len(raw), _field_values, raw)
                    await self._memory.note_read(self._holds, self._principal, values)

    def _is_untrusted(self, verdicts: Sequence[Verdict]) -> bool:
        settings, method = self._call.route.settings, self._message.method
        if method in (STREAM, "subscriptions/listen", "tasks/list") or (
            method.startswith("tasks/") and not self._call.opened.tool
        ):
            # What arrives without its call could be any tool's. Bare news of a changed list holds nothing.
            labels = [settings.labels, *(tool.labels for tool in settings.tools.values())]
            has_content = any(not _is_bare_news(each.inspection.original) for each in verdicts)
            return has_content and any("untrusted" in each for each in labels if each)
        if method == "resources/list":  # whoever wrote a resource named it
            return "untrusted" in (settings.labels or ()) and any(
                b'"uri"' in it.inspection.wire for it in verdicts
            )
        return "untrusted" in self._labels


def _is_bare_news(raw: bytes) -> bool:
    method = str(get(jsontext.parse_tolerantly(raw), "method")) if len(raw) < 1024 else ""
    return method == "ping" or method.endswith(("/list_changed", "/acknowledged"))


def _field_values(raw: bytes) -> list[str]:
    result = get(jsontext.parse_tolerantly(raw), "result")
    result = get(result, "result") or result  # a task's result holds the tool's
    blocks = [get(result, name) for name in ("content", "contents")]
    texts = [
        get(it, "text") or get(it, "resource", "text")
        for some in blocks
        if isinstance(some, list)
        for it in some
    ]
    return list(islice(destinations.whole_values([get(result, "structuredContent"), texts]), MAX_VALUES))
