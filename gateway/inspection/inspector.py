"""Scans a message once, and gives its two masked forms: one for its reader and one for the record."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from detectors import Finding, MessageKind, Scanner, TooManyFindings, fingerprints, marker, splice
from gateway.identity.secret import Secret
from gateway.inspection import opaque
from gateway.inspection.echoes import Echoes
from gateway.inspection.masks import Masks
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


@dataclass(slots=True)
class Inspection:
    original: bytes  # with any stand-ins restored
    wire: bytes  # what the reader gets
    stored: bytes  # every finding masked, whatever the reader may see
    decision: Decision = "pass"
    cause: str = ""  # the class behind the decision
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
        self._fingerprints = partial(fingerprints, fingerprint_key)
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
    ) -> Inspection:
        """Finds and masks what a message holds. `value` is its parsed form.

        Without `stand_ins`, every mask is a marker. A request's `restorer` first puts real values back, and
        a reply is also searched for their `echoes`.
        """
        found = self._scan(raw, kind, None if restorer else deep)
        if found and restorer:
            raw, found = restorer.restore(raw, found, partial(self._scan, kind=kind, deep=deep))
        if echoes:
            found = sorted([*found, *echoes.find(raw)], key=lambda finding: finding.start)
        inspection, media = Inspection(raw, raw, raw), opaque.media_in(value)
        if found:
            inspection.stored = splice(raw, [(finding, marker(finding.cls)) for finding in found])
            masked = self._judge(inspection, opaque.legible(raw, value, found, media), clearance)
            if masked and inspection.decision != "block":
                inspection.wire = self._masks.apply(raw, masked, stand_ins)
                inspection.masks_a_number = any(finding.bare for finding, _ in masked)
        if media:
            inspection.classes.append(MEDIA)
        return inspection

    def _scan(self, raw: bytes, kind: MessageKind, deep: DeepScan | None) -> list[Finding]:
        try:
            found = self.scanner.scan_json(raw, kind)
            return sorted({*found, *deep(raw)}, key=lambda finding: finding.start) if deep else found
        except TooManyFindings:
            status = 413 if kind == "arguments" else 502
            raise over_limit("findings", self._max_findings, "the count of findings", status) from None

    def _judge(
        self, inspection: Inspection, found: list[Finding], clearance: Clearance
    ) -> list[tuple[Finding, Action]]:
        """Notes the findings and the decision in the inspection, and gives those that are to be masked."""
        groups: defaultdict[tuple[str, str, bool], list[Finding]] = defaultdict(list)
        for finding in found:
            groups[finding.cls, finding.rule, finding.sample].append(finding)
        masked: list[tuple[Finding, Action]] = []
        classes = set()
        for (cls, rule, sample), group in groups.items():
            rule += SAMPLE if sample and rule not in RESTORED else ""
            action = clearance.ruling(cls, rule).action
            inspection.strengthen("modify" if rule in RESTORED else DECISIONS[action], cls)
            prints = self._fingerprints({finding.value for finding in group})
            inspection.findings.append(
                {"cls": cls, "rule": rule, "action": action, "count": len(group), "fingerprints": prints}
            )
            if action != "pass":
                masked += [(finding, action) for finding in group]
            if action != "pass" or not sample:  # a credential that opens nothing is no news
                classes.add(cls)
        inspection.classes = sorted(classes)
        return masked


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
