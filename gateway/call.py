"""One request, from its arrival to its last event."""

import time
from collections.abc import Awaitable
from typing import Any

from gateway.definitions import Definition
from gateway.handles import Edits
from gateway.identity.secret import NO_SECRET, Secret
from gateway.identity.verifier import Token
from gateway.inspection import Inspection
from gateway.policy import AgentPolicy, Permit
from gateway.protocol.messages import Message
from gateway.refusal import Refusal
from gateway.sealing import Seals
from gateway.state import ServedRoute, Setup
from infra import metrics
from schemas import events
from schemas.events import STRENGTH, Decision, EventKind, Outcome, Step


class Call:
    """Each decision fills in what the later ones need."""

    # Set by the second and third decisions.
    token: Token
    seals: Seals
    agent: AgentPolicy
    permit: Permit
    scope = ""  # whose catalogue and pins apply

    step: Step = "version"
    modern = True
    verified = False  # `token` is set
    forwarded = False
    closed = False
    tool = ""
    definition: Definition | None = None  # as the agent knows it
    live: Definition | None = None  # as the server lists it now
    shadow: Permit | Refusal | None = None
    arguments: Inspection | None = None
    credential = NO_SECRET  # the upstream's, which must not come back in a result
    decision: Decision = "pass"

    def __init__(self, setup: Setup, route: ServedRoute, headers: dict[str, str], http_method: str) -> None:
        self.setup, self.route, self.headers = setup, route, headers
        self.message = Message.bodiless(http_method)
        self.session: dict[str, str] = {}  # version and session headers, as the upstream gets them
        self.tasks: dict[str, str] = {}
        self.opened: Edits = {}
        self.started = time.perf_counter()
        self._number = 0
        self.facts: dict[str, Any] = {
            "v": events.VERSION,
            "call": events.new_call_id(),
            "route": route.name,
            "server": route.uri,
            "policy_version": setup.version,
        }

    def identify(self, token: Token) -> None:
        self.token, self.verified, principal = token, True, token.principal
        self.facts |= {"person": principal.person, "issuer": principal.issuer, "agent": principal.agent}
        self.seals = Seals(self.setup.sealer, principal.owner, self.route.name)
        self.scope = principal.owner if self.route.knows_person else ""

    def quote(self, text: str, *, ours: bool = False) -> str:
        """Text from this call's traffic, made fit for a record or an error."""
        token = self.token.secret if self.verified else Secret(self.headers.get("authorization", ""))
        return self.setup.inspector.quote(self.credential.scrub_text(token.scrub_text(text)), ours=ours)

    def record(
        self, kind: EventKind, fields: dict[str, Any], inspection: Inspection | None = None
    ) -> Awaitable[Any]:
        """Starts writing the call's next event."""
        record: Any = {**self.facts, "kind": kind, "n": self._number, "time": events.now(), **fields}
        if STRENGTH[fields["decision"]] > STRENGTH[self.decision]:
            self.decision = fields["decision"]
        recorder = self.setup.services.recorder
        if inspection is None:
            self._number += 1
            return recorder.append(record)
        entitlements = self.token.principal.entitlements if kind == "call" else None
        write, numbers = recorder.inspected(record, inspection, entitlements)
        self._number += numbers
        direction = "arguments" if kind == "call" else "results"
        for found in inspection.findings:
            metrics.FINDINGS.add((self.route.name, direction, found["cls"]), found["count"])
        return write

    def close(
        self, outcome: Outcome, status: int, fields: dict[str, Any], inspection: Inspection | None = None
    ) -> Awaitable[Any]:
        """Starts writing the last event, which is also the first if the call was refused."""
        self.closed, seconds = True, time.perf_counter() - self.started
        fields = {**fields, "outcome": outcome, "status": status, "duration_us": int(seconds * 1e6)}
        write = self.record("close" if self._number else "call", fields, inspection)
        metrics.CALLS.add((self.route.name, self.decision, outcome))
        metrics.CALL_SECONDS.observe((self.route.name,), seconds)
        return write

    @property
    def has_events(self) -> bool:
        return self._number > 0
