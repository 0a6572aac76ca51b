"""Puts a marker or a stand-in in the place of each finding that the reader may not see."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import blake2b
from operator import attrgetter, le
from typing import Any

from msgspec.structs import replace

from detectors import Finding, marker, splice
from detectors.masking import Depths, Replacement
from gateway.inspection.stand_ins import Hidden, StandIns, between_quotes
from schemas.classes import Action
from schemas.config.detection import Mask

MAX_HINT_CHARACTERS = 32

_ENDS_A_KEY = re.compile(rb'\\*"\s*:')
_NEEDS_ESCAPES = re.compile(r'["\\\x00-\x1f]')
_UNSAFE_IN_A_HINT = re.compile(r"[^A-Za-z0-9*#._-]")
_BACKSLASH = ord("\\")
_start, _end = attrgetter("start"), attrgetter("end")

# Findings of one kind get the same action.
Kind = tuple[str, str, bool]
kind_of: Callable[[Finding], Kind] = attrgetter("cls", "rule", "sample")


class Masks:
    def __init__(self, operators: Mapping[str, Mask], key: bytes) -> None:
        self._operators, self._salt = operators, blake2b(b"customs mask 1", key=key).digest()
        self._anonymizer: Any = None
        if operators:
            from presidio_anonymizer import AnonymizerEngine

            self._anonymizer = AnonymizerEngine()  # type: ignore[no-untyped-call]

    def apply(
        self, raw: bytes, found: list[Finding], actions: Mapping[Kind, Action], stand_ins: StandIns | None
    ) -> bytes:
        return splice(raw, found, partial(self._replacements, actions, stand_ins))

    def _replacements(
        self, actions: Mapping[Kind, Action], stand_ins: StandIns | None, raw: bytes, found: Sequence[Finding]
    ) -> Iterator[Replacement]:
        makers: dict[object, Callable[[bytes], bytes]] = {}
        made: dict[object, bytes] = {}  # a value often occurs many times
        keys: dict[str, int] = {}
        depths = Depths(raw)
        for finding in _disjoint(found):
            kind = finding.cls, finding.rule, finding.sample
            if (action := actions[kind]) == "redact" or not stand_ins:
                mask = self._marker(finding)
                # Two keys with the same marker would make a parser drop a member, so they are numbered.
                if not finding.bare and _ENDS_A_KEY.match(raw, finding.end):
                    mask += f"#{keys.setdefault(finding.value, len(keys) + 1)}"
                yield finding, mask.encode()
                continue
            text, depth, quoted = raw[finding.start : finding.end], 1, False
            if _BACKSLASH in text or not text.isascii():
                text, depth, quoted = _as_written(raw, finding, depths)
            if not (make := makers.get(key := (kind, finding.bare, depth, quoted))):
                pseudonym = action == "pseudonymize"
                like = Hidden(finding.cls, "", depth, finding.bare, finding.sample, pseudonym, quoted)
                make = makers[key] = stand_ins.maker(like)
            if not (stand_in := made.get((make, text))):
                stand_in = made[make, text] = make(text)
            yield finding, stand_in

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


def _as_written(raw: bytes, finding: Finding, depths: Depths) -> tuple[bytes, int, bool]:
    """The finding's `text`, `depth` and `quoted`, as `Hidden` explains them."""
    text, depth, quoted = raw[finding.start : finding.end].decode(errors="replace"), 1, False
    if "\\" in text and _NEEDS_ESCAPES.search(text := json.loads(f'"{text}"', strict=False)):
        depth = depths.at(finding.start)
        quoted = depth == 1 and between_quotes(raw, finding.start)
    return text.encode(errors="surrogatepass"), depth, quoted


def _disjoint(found: Sequence[Finding]) -> Sequence[Finding]:
    """Cuts findings so that they cover the same bytes with no overlap. An injection yields to its values.

    A value inside an injection thus keeps a stand-in of its own, and the checks that go with one.
    """
    if all(map(le, map(_end, found), map(_start, found[1:]))):
        return found
    values = _clipped([each for each in found if each.cls != "injection"])
    pieces, index = list(values), 0
    for order in _clipped([each for each in found if each.cls == "injection"]):
        start = order.start
        while index < len(values) and (value := values[index]).start < order.end:
            if value.start > start:
                pieces.append(replace(order, start=start, end=value.start))
            start = max(start, value.end)
            if value.end > order.end:
                break
            index += 1
        if start < order.end:
            pieces.append(replace(order, start=start))
    return sorted(pieces, key=_start)


def _clipped(found: list[Finding]) -> list[Finding]:
    kept, done = [], 0
    for finding in sorted(found, key=lambda each: (each.start, -each.end)):
        if finding.end > done:
            kept.append(replace(finding, start=max(done, finding.start)))
            done = finding.end
    return kept
