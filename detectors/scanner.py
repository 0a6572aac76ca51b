"""The inline tier: one Hyperscan pass finds candidates, and each one's rule confirms it."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Final

from detectors import decoding, rules
from detectors.decoding import json_string
from detectors.finding import Finding, MessageKind, TooManyFindings
from detectors.masking import splice
from detectors.patterns import Patterns
from detectors.scan import TOO_MUCH_WORK, Scan
from detectors.spans import final_findings, in_code_points
from schemas.config.detection import CustomClass

MAX_FINDINGS: Final = 250_000
# Confirming them together is quicker than going back and forth between the engine and the rules.
MATCHES_AT_A_TIME: Final = 4096


@lru_cache(maxsize=4)
def _compile(patterns: tuple[bytes, ...]) -> Patterns:
    """Pattern 0 matches, once, if the message needs decoding. The given ones follow."""
    return Patterns([decoding.NEEDS_DECODING, *patterns], once=[0])


class Scanner:
    """The inline detectors. Safe to share between threads. Every scan takes time linear in its input."""

    def __init__(self, classes: Mapping[str, CustomClass] = {}, max_findings: int = MAX_FINDINGS) -> None:
        self.max_findings = max_findings
        triggers, self._sweeps = rules.assemble(classes, self._scan_inside)
        self._patterns = _compile(tuple(trigger.pattern for trigger in triggers))
        self._confirmers = [(trigger.confirm, trigger.cost) for trigger in triggers]

    def scan_json(self, raw: bytes, kind: MessageKind = "result") -> list[Finding]:
        """The findings in a JSON value, in order, with offsets in its bytes. Raises `TooManyFindings`."""
        return self._run(Scan(raw, kind, self.max_findings))

    def _scan_inside(self, raw: bytes, outer: Scan) -> list[Finding]:
        """Scan text that a rule has decoded, at the cost of the message that holds it."""
        scan = Scan(raw, outer.kind, self.max_findings)
        scan.allowance = outer.allowance
        found = self._run(scan)
        outer.allowance = scan.allowance
        return found

    def _run(self, scan: Scan) -> list[Finding]:
        if not self._patterns.search(scan.raw, self._on_match, scan):
            scan.decode()
            self._patterns.search(scan.text, self._on_match, scan)
        if scan.matches:
            self._confirm(scan)
        for sweep in self._sweeps:
            sweep(scan)
        return final_findings(scan) if scan.found else []

    def _on_match(self, pattern: int, _start: int, end: int, _flags: int, scan: Scan) -> bool:
        """Notes one match. True stops the search, so that it can begin again on the decoded message."""
        if not pattern:
            return scan.decoded is None
        scan.matches.append((pattern - 1, end))
        if len(scan.matches) == MATCHES_AT_A_TIME:
            self._confirm(scan)
        return False

    def _confirm(self, scan: Scan) -> None:
        confirmers, resumes = self._confirmers, scan.resume
        for trigger, end in scan.matches:
            confirm, cost = confirmers[trigger]
            if end <= scan.media_end or end <= resumes.get(confirm, 0):
                cost = 1
            elif resume := confirm(scan, end):
                resumes[confirm] = resume
            scan.allowance -= cost
            if scan.allowance < 0:
                raise TooManyFindings(TOO_MUCH_WORK)
        scan.matches.clear()

    def scan_text(self, text: str, kind: MessageKind = "result") -> list[Finding]:
        """What `scan_json` finds in this text as a JSON string, with offsets in code points."""
        raw = json_string(text)
        return in_code_points(raw, self.scan_json(raw, kind))

    def mask_json(self, raw: bytes, spared: str = "") -> bytes:
        """The message with every finding replaced by its marker, but for those of the `spared` class."""
        return splice(raw, [each for each in self.scan_json(raw) if each.cls != spared])

    def mask_text(self, text: str, spared: str = "") -> str:
        raw = json_string(text)
        masked = self.mask_json(raw, spared)
        return text if masked == raw else str(json.loads(masked))
