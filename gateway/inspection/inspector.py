"""Scans a message once, and gives its two masked forms: one for its reader and one for the record."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from detectors import Finding, MessageKind, Scanner, TooManyFindings, fingerprints, marker, splice
from gateway.identity.secret import Secret
from gateway.inspection.sealing import Seals
from gateway.policy.actions import DECISIONS, RECORD_ONLY, Clearance
from gateway.protocol import jsontext
from gateway.protocol.jsontext import Path, get
from gateway.protocol.messages import META
from gateway.refusal import INVALID_REQUEST, Refusal, over_limit
from schemas.classes import MEDIA, Direction
from schemas.config import Config
from schemas.events import STRENGTH, Decision, Findings

MAX_EXCERPT_CHARACTERS = 1000
MAX_REFUSED_BYTES = 16 * 1024
MAX_SCANNED_CHARACTERS = 128 * 1024

DeepScan = Callable[[bytes], list[Finding]]
Replacement = tuple[Finding, str | int | None]

# Values that the peer must get back exactly, and that no model reads: in any message, and by method.
_OPAQUE: tuple[Path, ...] = (
    ("id",),
    ("params", "_meta", "progressToken"),
    ("params", "_meta", META + "subscriptionId"),
)
_OPAQUE_PARAMETER = {"list": "cursor", "cancelled": "requestId", "progress": "progressToken"}
_MODEL_READS = frozenset({"content", "structuredContent", "contents", "messages"})
_SHORT_OPAQUE = 1024
_HOLDS_NO_MEDIA = frozenset({"structuredContent", "arguments", "_meta", "tools", "resources"})
_BASE64 = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/=\r\n]*")
_ENDS_A_KEY = re.compile(rb'\\*"\s*:')
_MASKED_KEY = re.compile(rb'\]\\*"\s*:')
_RESTORED = "pseudonym.restored"


@dataclass(slots=True)
class Inspection:
    original: bytes
    wire: bytes  # what the reader gets
    stored: bytes  # every finding masked, whatever the reader may see
    decision: Decision = "pass"
    cause: str = ""  # the class behind the decision
    classes: list[str] = field(default_factory=list)
    findings: list[Findings] = field(default_factory=list)
    replacements: Sequence[Replacement] = ()  # what made `wire` from `original`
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
        seals: Seals | None = None,
        deep: DeepScan | None = None,
    ) -> Inspection:
        """Finds and masks what a message holds. `value` is its parsed form. Pseudonyms need `seals`."""
        try:
            found = self.scanner.scan_json(raw, kind)
            if deep:
                found = sorted({*found, *deep(raw)}, key=lambda finding: finding.start)
        except TooManyFindings:
            status = 413 if kind == "arguments" else 502
            raise over_limit("findings", self._max_findings, "the count of findings", status) from None
        inspection = Inspection(raw, raw, raw)
        media = _media(value)
        if found:
            if seals and kind == "arguments":
                found = [_restore(f, seals) if f.rule == "mask.pseudonym" else f for f in found]
            self._mask(inspection, found, _legible(raw, value, found, media), clearance, seals)
        if media:
            inspection.classes.append(MEDIA)
        return inspection

    def _mask(
        self,
        inspection: Inspection,
        found: list[Finding],
        legible: list[Finding],
        clearance: Clearance,
        seals: Seals | None,
    ) -> None:
        values: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for finding in legible:
            values[(finding.cls, finding.rule)].append(finding.value)
        actions = {}
        for (cls, rule), texts in values.items():
            action = actions[cls, rule] = clearance.ruling(cls, rule).action
            restored = rule == _RESTORED and action == "pass"
            inspection.strengthen("modify" if restored else DECISIONS[action], cls)
            prints = self._fingerprints(set(texts))
            inspection.findings.append(
                {"cls": cls, "rule": rule, "action": action, "count": len(texts), "fingerprints": prints}
            )
        inspection.classes = sorted({cls for cls, _ in values})

        raw = inspection.original
        markers: list[Replacement] = [(finding, marker(finding.cls)) for finding in found]
        inspection.stored = splice(raw, markers)
        if inspection.decision in ("pass", "block"):
            return
        if legible is found and set(actions.values()) == {"redact"}:
            inspection.replacements, inspection.wire = markers, inspection.stored
        else:
            inspection.replacements = [
                (finding, _stand_in(finding, action, seals))
                for finding in legible
                if (action := actions[(finding.cls, finding.rule)]) != "pass" or finding.rule == _RESTORED
            ]
            inspection.wire = splice(raw, inspection.replacements)
        if _MASKED_KEY.search(inspection.wire):
            inspection.replacements = list(_distinct_keys(raw, inspection.replacements))
            inspection.wire = splice(raw, inspection.replacements)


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
    reason = (
        f"the {direction} hold data of the class {cls} (rule {', '.join(rules)}). {advice}. "
        f"An operator can allow it with `{cls}: pass` under {clearance.key}"
    )
    return Refusal(f"{direction}.{cls}", reason, for_model=True, key=clearance.ruling(cls).key, advice_on="")


def mask_policy(config: Config, raw: bytes) -> bytes:
    """The policy's text, made fit for the record. Its addresses are servers', not people's."""
    return Scanner(config.classes).mask_json(raw, spared="ip_address")


def _restore(finding: Finding, seals: Seals) -> Finding:
    cls, value = seals.restore(finding.value)
    return replace(finding, cls=cls, rule=_RESTORED, value=value)


def _stand_in(finding: Finding, action: str, seals: Seals | None) -> str:
    if action == "pass":
        return finding.value
    if action == "pseudonymize" and seals:
        return seals.pseudonym(finding.cls, finding.value)
    return marker(finding.cls)


def _distinct_keys(raw: bytes, replacements: Sequence[Replacement]) -> Iterator[Replacement]:
    """Two keys with the same mask would make a parser drop a member, so masked keys are numbered."""
    numbers: dict[str, int] = {}
    for finding, text in replacements:
        if text == marker(finding.cls) and not finding.bare and _ENDS_A_KEY.match(raw, finding.end):
            text = f"{text}#{numbers.setdefault(finding.value, len(numbers) + 1)}"
        yield finding, text


def _media(message: dict[str, Any]) -> dict[Path, str]:
    """The Base64 of each image, sound and binary resource among the protocol's own blocks."""
    media: dict[Path, str] = {}
    blocks: list[tuple[Path, dict[str, Any]]] = [((), message)]
    for path, block in blocks:  # which grows as it is read
        for key, item in block.items():
            if type(item) is str:
                if (key == "data" and block.get("type") in ("image", "audio")) or (
                    key == "blob" and not str(block.get("mimeType")).startswith("text/")
                ):
                    media[*path, key] = item
            elif key in _HOLDS_NO_MEDIA:
                continue
            elif type(item) is dict:
                blocks.append(((*path, key), item))
            elif type(item) is list:
                blocks += [((*path, key, n), each) for n, each in enumerate(item) if type(each) is dict]
    return media


def _opaque_paths(message: dict[str, Any]) -> tuple[Path, ...]:
    if isinstance(result := message.get("result"), dict):
        return (("id",), ("result", "nextCursor")) if _MODEL_READS.isdisjoint(result) else (("id",),)
    parameter = _OPAQUE_PARAMETER.get(str(message.get("method")).rpartition("/")[2])
    return (*_OPAQUE, ("params", parameter)) if parameter else _OPAQUE


def _legible(raw: bytes, value: Any, found: list[Finding], media: dict[Path, str]) -> list[Finding]:
    """The findings that lie outside ids, cursors and media, whose bytes may look like anything by chance."""
    paths = [path for path, data in media.items() if path[-1] == "data" and _BASE64.fullmatch(data)]
    for path in _opaque_paths(value):
        if type(opaque := get(value, *path)) in (str, int) and len(text := str(opaque)) > 5:
            # Finding a value's place costs a parse, so it is done only if a finding may be there.
            suspect = len(text) > _SHORT_OPAQUE or any(finding.value in text for finding in found)
            paths += [path] if suspect else []
    if not paths:
        return found
    spans, legible = [span for _, span in reversed(jsontext.locate(raw, paths))], []
    for finding in found:
        while spans and spans[-1][1] <= finding.start:
            spans.pop()
        if not spans or finding.start < spans[-1][0]:
            legible.append(finding)
    return legible
