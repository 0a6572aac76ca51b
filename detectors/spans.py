"""Turns what the rules reported into a message's findings, in the offsets that callers use."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import replace

from detectors.decoding import unescape
from detectors.finding import Finding
from detectors.scan import Scan
from schemas.classes import PERSON_IN_PROSE

# Classes that read the same digits differently, the surest first. Of two that overlap, one is a mistake.
_SUREST_FIRST = "iban credit_card us_ssn national_id passport bank_account date_of_birth ip_address phone"
_RIVALS = {cls: rank for rank, cls in enumerate(_SUREST_FIRST.split())}
_span = attrgetter("start", "end")


def final_findings(scan: Scan) -> list[Finding]:
    """The findings in order, without repeats and rival readings, with offsets in the bytes as sent."""
    found = scan.found
    if len(found) == 1 and not (scan.exempt or scan.decoded):
        return found
    found.sort(key=_span)
    if scan.exempt:
        found = _outside(found, sorted(scan.exempt))
    for earlier, later in pairwise(found):
        if later.start < earlier.end:
            found = _merged(found, scan.text)
            break
    if not scan.decoded:
        return found
    spans = (scan.decoded.raw_span(each.start, each.end) for each in found)
    return [replace(each, start=start, end=end) for each, (start, end) in zip(found, spans, strict=True)]


def _outside(found: Iterable[Finding], spans: Sequence[tuple[int, int]]) -> list[Finding]:
    """The findings that lie inside none of the sorted spans."""
    starts = [start for start, _ in spans]

    def inside(finding: Finding) -> bool:
        nearest = bisect_right(starts, finding.start)
        return nearest > 0 and finding.end <= spans[nearest - 1][1] and finding.cls != "mask"

    return [finding for finding in found if not inside(finding)]


def _merged(found: Iterable[Finding], text: bytes) -> list[Finding]:
    """Joins the findings that overlap and are of one class, or of rival classes."""
    kept: list[Finding] = []
    latest: dict[str, int] = {}  # for each class, and for the rivals together: an index into `kept`
    for finding in found:
        family = "" if finding.cls in _RIVALS else finding.cls
        index = latest.get(family)
        if index is None or kept[index].end <= finding.start or finding.inner or kept[index].inner:
            latest[family] = len(kept)
            kept.append(finding)
            continue
        earlier = kept[index]
        surer = finding if _RIVALS.get(finding.cls, 0) < _RIVALS.get(earlier.cls, 0) else earlier
        if earlier.rule == PERSON_IN_PROSE or (earlier.rule == "secret.field" and finding.cls == "secret"):
            surer = finding  # its rule says more
        end = max(earlier.end, finding.end)
        if _span(surer) != (earlier.start, end):
            surer = replace(surer, start=earlier.start, end=end, value="")
        kept[index] = replace(surer, sample=earlier.sample and finding.sample) if surer.sample else surer
    return [
        each if each.value else replace(each, value=unescape(text[each.start : each.end])) for each in kept
    ]


def in_code_points(raw: bytes, found: Sequence[Finding]) -> list[Finding]:
    """Findings in a JSON string's bytes, moved to the offsets of its text."""
    points, previous = {}, 1
    count = 0
    for offset in sorted({offset for finding in found for offset in _span(finding)}):
        count += len(json.loads(b'"%b"' % raw[previous:offset]))
        points[offset], previous = count, offset
    return [replace(finding, start=points[finding.start], end=points[finding.end]) for finding in found]
