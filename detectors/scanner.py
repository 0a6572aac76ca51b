"""The inline tier: one Hyperscan pass finds candidates, and each one's rule confirms it."""

import json
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Final

import hyperscan

from detectors import rules, view
from detectors.finding import Finding, Kind, TooManyFindings
from detectors.masking import marker, splice
from detectors.page import Page, Rule
from detectors.view import View, quote
from schemas.config.detection import CustomClass

MAX_FINDINGS: Final = 250_000
CANDIDATES_PER_FINDING: Final = 4  # how many near misses the limit on findings allows for each

# Classes that read the same digits differently, the surest first. Of two that overlap, one is a mistake.
_RIVALS = {cls: rank for rank, cls in enumerate(("iban", "credit_card", "us_ssn", "ip_address", "phone"))}
_span = itemgetter(2, 3)


@lru_cache(maxsize=4)
def _compile(triggers: tuple[bytes, ...]) -> hyperscan.Database:
    database = hyperscan.Database()
    flags = [hyperscan.HS_FLAG_SINGLEMATCH] + [0] * len(triggers)
    database.compile([view.TRIGGER, *triggers], ids=list(range(len(flags))), flags=flags)
    return database


class Scanner:
    """Safe to share between threads. Every scan takes time linear in its input."""

    def __init__(self, classes: Mapping[str, CustomClass] = {}, max_findings: int = MAX_FINDINGS) -> None:
        self.max_findings = max_findings
        chosen, self._sweeps = rules.assemble(classes, self.scan_json)
        self._database = _compile(tuple(rule.trigger for rule in chosen))
        self._on_match = _dispatcher(chosen, max(max_findings, MAX_FINDINGS) * CANDIDATES_PER_FINDING)
        self._local = threading.local()

    def scan_json(self, raw: bytes, kind: Kind = "result") -> list[Finding]:
        """The findings in a JSON value, in order, with offsets in its bytes. Raises `TooManyFindings`."""
        page = Page(raw, kind, self.max_findings)
        try:
            scratch = self._local.spare.pop()
        except (AttributeError, IndexError):
            # A scan of Base64 text runs inside its message's scan, so a thread may need several.
            vars(self._local).setdefault("spare", [])
            scratch = hyperscan.Scratch(self._database)
        try:
            self._database.scan(raw, self._on_match, 0, page, scratch)
        except hyperscan.ScanTerminated:
            respelled = View(raw)
            page = Page(respelled.text, kind, self.max_findings, respelled)
            self._database.scan(page.text, self._on_match, 0, page, scratch)
        finally:
            self._local.spare.append(scratch)
        for sweep in self._sweeps[kind]:
            sweep(page, raw)
        return settle(page) if page.found else []

    def scan_text(self, text: str, kind: Kind = "result") -> list[Finding]:
        """What `scan_json` finds in this text as a JSON string, with offsets in code points."""
        raw = quote(text)
        return in_code_points(raw, self.scan_json(raw, kind))

    def mask_json(self, raw: bytes, spared: str = "") -> bytes:
        """With every finding replaced by its marker, but for those of the `spared` class."""
        return splice(raw, [(each, marker(each.cls)) for each in self.scan_json(raw) if each.cls != spared])

    def mask_text(self, text: str, spared: str = "") -> str:
        raw = quote(text)
        masked = self.mask_json(raw, spared)
        return text if masked == raw else str(json.loads(masked))


def _dispatcher(chosen: Sequence[Rule], limit: int) -> Callable[..., bool]:
    confirmers = [rule.confirm for rule in chosen]

    def on_match(trigger: int, _start: int, end: int, _flags: int, page: Page) -> bool:
        """True stops the scan, so that it can begin again on the view."""
        if not trigger:
            return page.view is None
        page.candidates += 1
        if page.candidates > limit:
            raise TooManyFindings(f"more than {limit} near misses")
        confirm = confirmers[trigger - 1]
        if end > page.resume.get(confirm, 0) and (resume := confirm(page, end)):
            page.resume[confirm] = resume
        return False

    return on_match


def settle(page: Page) -> list[Finding]:
    """A page's findings in order, without repeats and rival readings, in the offsets of the bytes as sent."""
    found = page.found
    found.sort(key=_span)
    if page.exempt:
        found = _outside(found, sorted(page.exempt))
    reach = 0
    for finding in found:
        if finding[2] < reach:
            found = _untangled(found, page.text)
            break
        reach = finding[3]
    if page.view is None:
        return found
    raw_span = page.view.raw_span
    return [tuple.__new__(Finding, each[:2] + raw_span(each[2], each[3]) + each[4:]) for each in found]


def _outside(found: Iterable[Finding], spans: Sequence[tuple[int, int]]) -> list[Finding]:
    starts = [start for start, _ in spans]

    def inside(finding: Finding) -> bool:
        nearest = bisect_right(starts, finding.start)
        return nearest > 0 and finding.end <= spans[nearest - 1][1] and finding.cls != "mask"

    return [finding for finding in found if not inside(finding)]


def _untangled(found: Iterable[Finding], text: bytes) -> list[Finding]:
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
        end = max(earlier.end, finding.end)
        if _span(surer) != (earlier.start, end):
            surer = surer._replace(start=earlier.start, end=end, value="")
        kept[index] = surer
    return [
        each if each.value else each._replace(value=view.unescape(text[each[2] : each[3]])) for each in kept
    ]


def in_code_points(raw: bytes, found: Sequence[Finding]) -> list[Finding]:
    """Findings in a JSON string's bytes, moved to the offsets of its text."""
    points, previous = {}, 1
    count = 0
    for offset in sorted({offset for finding in found for offset in _span(finding)}):
        count += len(json.loads(b'"%b"' % raw[previous:offset]))
        points[offset], previous = count, offset
    return [finding._replace(start=points[finding.start], end=points[finding.end]) for finding in found]
