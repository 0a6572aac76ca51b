"""What Customs itself writes into traffic: markers, stand-ins, pseudonyms and sealed values."""

import re

from detectors.scan import Scan, Trigger


def _ours(head: bytes, rest: bytes, rule_in_arguments: str | None) -> Trigger:
    tail = re.compile(rest)

    def confirm(scan: Scan, end: int) -> int | None:
        if not (found := tail.match(scan.text, end)):
            return None
        scan.exempt.append((end - len(head), found.end()))
        if rule_in_arguments and scan.kind == "arguments":
            scan.add("mask", rule_in_arguments, end - len(head), found.end())
        return found.end()

    return Trigger(re.escape(head), confirm)


TRIGGERS = [
    _ours(b"[CUSTOMS-REDACTED:", rb"\w{1,64}\]", "mask.marker"),
    _ours(b"customs-redacted", rb"(?:@masked\.invalid)?", "mask.marker"),
    _ours(b"[CUSTOMS-PSEUDONYM:", rb"\w{1,64}:[\w-]++\]", "mask.pseudonym"),
    _ours(b"customs1.", rb"[\w-]++", None),
]
