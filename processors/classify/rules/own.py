"""What Customs itself writes into traffic: markers, stand-ins, pseudonyms and sealed values."""

import re

from processors.classify.page import Page, Rule


def _ours(head: bytes, rest: bytes, *, is_mask: bool) -> Rule:
    tail = re.compile(rest)

    def confirm(page: Page, end: int) -> int | None:
        if not (found := tail.match(page.text, end)):
            return None
        page.exempt.append((end - len(head), found.end()))
        if is_mask and page.kind == "arguments":
            page.add("mask", "mask.marker", end - len(head), found.end())
        return found.end()

    return Rule(re.escape(head), confirm)


RULES = [
    _ours(b"[CUSTOMS-REDACTED:", rb"\w{1,64}\]", is_mask=True),
    _ours(b"customs-redacted@masked.invalid", b"", is_mask=True),
    _ours(b"https://masked.invalid/customs-redacted", b"", is_mask=True),
    _ours(b"[CUSTOMS-PSEUDONYM:", rb"\w{1,64}:[\w-]++\]", is_mask=False),
    _ours(b"customs1.", rb"[\w-]++", is_mask=False),
]
