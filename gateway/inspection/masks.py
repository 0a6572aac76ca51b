"""Puts a marker or a stand-in in the place of each finding that the reader may not see."""

import json
import re
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import groupby, pairwise
from typing import Any

from msgspec.structs import replace

from detectors import Finding, marker, splice
from detectors.decoding import DecodedMessage, json_string
from detectors.masking import Depths, Replacement, blob_text
from gateway.inspection.stand_ins import Hidden, StandIns, between_quotes
from schemas.classes import Action
from schemas.config.detection import Mask

MAX_HINT_CHARACTERS = 32

_ENDS_A_KEY = re.compile(rb'\\*"\s*:')
_NEEDS_ESCAPES = re.compile(r'["\\\x00-\x1f]')
_UNSAFE_IN_A_HINT = re.compile(r"[^A-Za-z0-9*#._-]")

Masked = tuple[Finding, Action]


class Masks:
    def __init__(self, operators: Mapping[str, Mask], key: bytes) -> None:
        self._operators, self._salt = operators, blake2b(b"customs mask 1", key=key).digest()
        self._anonymizer: Any = None
        if operators:
            from presidio_anonymizer import AnonymizerEngine

            self._anonymizer = AnonymizerEngine()  # type: ignore[no-untyped-call]

    def apply(self, raw: bytes, masked: list[Masked], stand_ins: StandIns | None) -> bytes:
        return splice(raw, self._replacements(raw, masked, stand_ins))

    def _replacements(
        self, raw: bytes, masked: list[Masked], stand_ins: StandIns | None
    ) -> list[Replacement]:
        masked.sort(key=lambda each: each[0].start)
        replacements: list[Replacement] = []
        if any(finding.inner for finding, _ in masked):
            for _, group in groupby((each for each in masked if each[0].inner), lambda each: each[0].start):
                replacements += self._in_base64(raw, list(group), stand_ins)
            masked = [each for each in masked if not each[0].inner]
        made: dict[Hidden, str] = {}
        keys: dict[str, int] = {}
        depths = Depths(raw)
        for finding, action in _disjoint(masked):
            if action == "redact" or not stand_ins:
                text = self._marker(finding)
                # Two keys with the same marker would make a parser drop a member, so they are numbered.
                if not finding.bare and _ENDS_A_KEY.match(raw, finding.end):
                    text += f"#{keys.setdefault(finding.value, len(keys) + 1)}"
            else:
                hidden = _hidden(raw, finding, depths, action == "pseudonymize")
                text = made.get(hidden) or made.setdefault(hidden, stand_ins.make(hidden))
            replacements.append((finding, text))
        return replacements

    def _in_base64(self, raw: bytes, masked: list[Masked], stand_ins: StandIns | None) -> list[Replacement]:
        outer = masked[0][0]
        document = json_string(blob_text(DecodedMessage(raw[outer.start : outer.end]).text) or "")
        inside = [(finding.inner, action) for finding, action in masked if finding.inner]
        return [
            (replace(outer, inner=each), new) for each, new in self._replacements(document, inside, stand_ins)
        ]

    def _marker(self, finding: Finding) -> str:
        """The class's marker, with the hint that its Presidio operator leaves of the value."""
        if not (mask := self._operators.get(finding.cls)):
            return marker(finding.cls)
        from presidio_anonymizer.entities import OperatorConfig, RecognizerResult

        value = finding.value
        if mask.type == "hash":
            operator = OperatorConfig("hash", {"hash_type": "sha256", "salt": self._salt})
        else:
            value = "".join(filter(str.isalnum, value))[-MAX_HINT_CHARACTERS:] or "*"
            hidden = max(len(value) - mask.keep_last, (len(value) + 1) // 2)  # never show over half
            operator = OperatorConfig(
                "mask", {"masking_char": "*", "chars_to_mask": hidden, "from_end": False}
            )
        span = RecognizerResult(finding.cls, 0, len(value), 1.0)
        hint = self._anonymizer.anonymize(value, [span], {finding.cls: operator}).text
        return marker(finding.cls, _UNSAFE_IN_A_HINT.sub("*", hint[:16] if mask.type == "hash" else hint))


def _hidden(raw: bytes, finding: Finding, depths: Depths, pseudonym: bool) -> Hidden:
    text, depth, quoted = raw[finding.start : finding.end].decode(errors="replace"), 1, False
    if "\\" in text and _NEEDS_ESCAPES.search(text := json.loads(f'"{text}"', strict=False)):
        depth = depths.at(finding.start)
        quoted = depth == 1 and between_quotes(raw, finding.start)
    return Hidden(finding.cls, text, depth, finding.bare, finding.sample, pseudonym, quoted)


def _disjoint(masked: Sequence[Masked]) -> Sequence[Masked]:
    """Cuts findings so that they cover the same bytes with no overlap. An injection yields to its values.

    A value inside an injection thus keeps a stand-in of its own, and the checks that go with one.
    """
    if all(first[0].end <= second[0].start for first, second in pairwise(masked)):
        return masked
    values = _clipped([each for each in masked if each[0].cls != "injection"])
    pieces, index = list(values), 0
    for order, action in _clipped([each for each in masked if each[0].cls == "injection"]):
        start = order.start
        while index < len(values) and values[index][0].start < order.end:
            value = values[index][0]
            if value.start > start:
                pieces.append((replace(order, start=start, end=value.start), action))
            start = max(start, value.end)
            if value.end > order.end:
                break
            index += 1
        if start < order.end:
            pieces.append((replace(order, start=start), action))
    return pieces


def _clipped(masked: list[Masked]) -> list[Masked]:
    kept, done = [], 0
    for finding, action in sorted(masked, key=lambda each: (each[0].start, -each[0].end)):
        if finding.end > done:
            kept.append((replace(finding, start=max(done, finding.start)), action))
            done = finding.end
    return kept
