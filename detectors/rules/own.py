"""What Customs itself writes into traffic: markers, stand-ins, pseudonyms and sealed values."""

import re

from detectors.page import Page, Rule


def _ours(head: bytes, rest: bytes, rule_in_arguments: str | None) -> Rule:
    tail = re.compile(rest)

    def confirm(page: Page, end: int) -> int | None:
        if not (found := tail.match(page.text, end)):
            return None
        page.exempt.append((end - len(head), found.end()))
        if rule_in_arguments and page.kind == "arguments":
            page.add("mask", rule_in_arguments, end - len(head), found.end())
        return found.end()

    return Rule(re.escape(head), confirm)


RULES = [
    _ours(b"[CUSTOMS-REDACTED:", rb"\w{1,64}\]", "mask.marker"),
    _ours(b"customs-redacted", rb"(?:@masked\.invalid)?", "mask.marker"),
    _ours(b"[CUSTOMS-PSEUDONYM:", rb"\w{1,64}:[\w-]++\]", "mask.pseudonym"),
    _ours(b"customs1.", rb"[\w-]++", None),
]
