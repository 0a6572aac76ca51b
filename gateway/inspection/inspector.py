"""Scans a message once, and gives its two masked forms: one for its reader and one for the record."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from detectors import Finding, MessageKind, Scanner, TooManyFindings, fingerprints, splice
from gateway.identity.secret import Secret
from gateway.inspection import opaque
from gateway.inspection.echoes import Echoes
from gateway.inspection.masks import Kind, Masks, kind_of
from gateway.inspection.restoring import Restorer
from gateway.inspection.stand_ins import StandIns
from gateway.policy.actions import DECISIONS, RECORD_ONLY, Clearance
from gateway.refusal import INVALID_REQUEST, Refusal, over_limit
from schemas.classes import MEDIA, RESTORED, SAMPLE, Action, Direction
from schemas.config import Config
from schemas.events import STRENGTH, Decision, Findings

MAX_EXCERPT_CHARACTERS = 1000
MAX_REFUSED_BYTES = 16 * 1024
MAX_SCANNED_CHARACTERS = 128 * 1024

DeepScan = Callable[[bytes], list[Finding]]
_is_number = attrgetter("bare")


@dataclass(slots=True)
class Inspection:
    original: bytes  # with any stand-ins restored
    wire: bytes  # what the reader gets
    stored: bytes  # every finding masked, whatever the reader may see
    decision: Decision = "pass"
    cause: str = ""  # the class behind the decision, or what was modified
    classes: list[str] = field(default_factory=list)
    findings: list[Findings] = field(default_factory=list)
    masks_a_number: bool = False
    whole_bytes: int = 0  # the message's size, if `stored` is only its beginning

    def strengthen(self, decision: Decision, cause: str = "") -> None:
        if STRENGTH[decision] > STRENGTH[self.decision]:
            self.decision, self.cause = decision, cause

    def include(self, other: "Inspection") -> None:
        """Count what was found beside the scan: in the message's headers, or scrubbed from it before."""
        self.strengthen(other.decision, other.cause)
        self.findings += other.findings
        self.classes = sorted({*self.classes, *other.classes})


class Inspector:
    def __init__(self, config: Config, fingerprint_key: bytes) -> None:
        self.scanner = Scanner(config.classes, config.limits.findings)
        self._fingerprint_key = fingerprint_key
        self._masks = Masks(config.masks, fingerprint_key)
        self._max_findings = config.limits.findings

    def excerpt(self, text: str, *secrets: Secret, advice: bool = False) -> str:
        """Masks and shortens text from traffic, so that it can stand in a record or an error.

        `advice` is a sentence of our own. It tells the model what to do, and must not pass for an injection.
        """
        if len(text) > MAX_SCANNED_CHARACTERS:
            return "(too long to quote)"
        raw = text.encode(errors="replace")
        for secret in secrets:
            raw = secret.scrub(raw)
        try:
            masked = self.scanner.mask_text(raw.decode(), "injection" if advice else "")
        except TooManyFindings:
            return "(too many findings to quote)"
        half = MAX_EXCERPT_CHARACTERS // 2
        return masked if len(masked) <= 2 * half else f"{masked[:half]}…{masked[-half:]}"

    def for_record(self, raw: bytes, kind: MessageKind, secret: Secret) -> Inspection:
        """Inspects what a caller sent that is only to be stored."""
        try:
            return self.inspect(secret.scrub(raw), {}, kind, RECORD_ONLY)
        except Refusal as refusal:
            raise Refusal(refusal.rule, refusal.reason, status=413, code=INVALID_REQUEST) from None

    def glance(self, request: bytes, token: Secret) -> Inspection:
        """Inspects the beginning of a refused request, for the record."""
        inspection = self.for_record(request[: 2 * MAX_REFUSED_BYTES], "arguments", token)
        if len(request) > 2 * MAX_REFUSED_BYTES:
            # A value that was cut in two may have been missed, so what lies near the cut is dropped.
            inspection.stored, inspection.whole_bytes = inspection.stored[:-MAX_REFUSED_BYTES], len(request)
        return inspection

    def inspect(
        self,
        raw: bytes,
        value: Any,
        kind: MessageKind,
        clearance: Clearance,
        stand_ins: StandIns | None = None,
        deep: DeepScan | None = None,
        restorer: Restorer | None = None,
        echoes: Echoes | None = None,
        handles: Collection[str] = (),
    ) -> Inspection:
        """Finds and masks what a message holds. `value` is its parsed form.

        Without `stand_ins`, every mask is a marker. A request's `restorer` first puts real values back, and
        a reply is also searched for their `echoes`. Nothing is masked in `handles`, which the gateway sealed.
        """
        found = self._scan(raw, kind, None if restorer else deep)
        if found and restorer:
            raw, found = restorer.restore(raw, found, partial(self._scan, kind=kind, deep=deep))
        if echoes:
            found = sorted([*found, *echoes.find(raw)], key=lambda finding: finding.start)
        inspection, media = Inspection(raw, raw, raw), opaque.media_in(value)
        if found:
            inspection.stored = splice(raw, found)
            found = opaque.legible(raw, value, found, media, handles)
            actions = self._judge(inspection, found, clearance)
            if "pass" in actions.values():
                found = [finding for finding in found if actions[kind_of(finding)] != "pass"]
            if found and inspection.decision != "block":
                inspection.wire = self._masks.apply(raw, found, actions, stand_ins)
                inspection.masks_a_number = any(map(_is_number, found))
        if media:
            inspection.classes.append(MEDIA)
        return inspection

    def _scan(self, raw: bytes, kind: MessageKind, deep: DeepScan | None) -> list[Finding]:
        try:
            found = self.scanner.scan_json(raw, kind)
            if not deep:
                return found
            # Not a set: findings that start together, as all in one Base64 text do, must keep their order.
            return sorted(dict.fromkeys([*found, *deep(raw)]), key=lambda finding: finding.start)
        except TooManyFindings:
            status = 413 if kind == "arguments" else 502
            raise over_limit("findings", self._max_findings, "the count of findings", status) from None

    def _judge(
        self, inspection: Inspection, found: list[Finding], clearance: Clearance
    ) -> dict[Kind, Action]:
        """Notes the findings and the decision in the inspection, and gives the action for each kind."""
        values: defaultdict[Kind, list[str]] = defaultdict(list)
        for finding in found:
            values[finding.cls, finding.rule, finding.sample].append(finding.value)
        actions, classes = {}, set()
        for kind, group in values.items():
            cls, rule, sample = kind
            rule += SAMPLE if sample and rule not in RESTORED else ""
            action = actions[kind] = clearance.ruling(cls, rule).action
            if rule in RESTORED:
                inspection.strengthen("modify", f"restored a hidden {cls}")
            else:
                inspection.strengthen(DECISIONS[action], cls)
            prints = fingerprints(self._fingerprint_key, set(group))
            inspection.findings.append(
                {"cls": cls, "rule": rule, "action": action, "count": len(group), "fingerprints": prints}
            )
            if action != "pass" or not sample:  # a credential that opens nothing is no news
                classes.add(cls)
        inspection.classes = sorted(classes)
        return actions


def blocked(inspection: Inspection, clearance: Clearance, direction: Direction) -> Refusal:
    """The refusal of a message whose inspection says `block`, with advice that the model can act on."""
    cls = inspection.cause
    rules = sorted(
        {found["rule"] for found in inspection.findings if (found["cls"], found["action"]) == (cls, "block")}
    )
    if cls == "mask":
        advice = "It stands for a value that you were not shown, and would overwrite it; leave that part out"
    else:
        advice = "Try again without it" if direction == "arguments" else "The server did run the call"
        advice += f". An operator can allow it with `{cls}: pass` under {clearance.key}"
    reason = f"the {direction} hold data of the class {cls} (rule {', '.join(rules)}). {advice}"
    return Refusal(f"{direction}.{cls}", reason, for_model=True, key=clearance.ruling(cls).key, advice_on="")


def mask_policy(config: Config, raw: bytes) -> bytes:
    """The policy's text, made fit for the record. Its addresses are servers', not people's."""
    return Scanner(config.classes).mask_json(raw, spared="ip_address")
