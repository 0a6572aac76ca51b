"""Text inside the Base64 of a resource's `blob`."""

import re
from collections.abc import Callable

from processors.classify.finding import Finding, Kind
from processors.classify.masking import blob_text
from processors.classify.page import SPACE, Page, Rule
from processors.classify.view import quote

_VALUE = re.compile(rb'%b*+\\*+"((?:[\w+/=-]++| |\\++[nr]){8,}+)\\*+"' % SPACE)


def rules(scan: Callable[[bytes, Kind], list[Finding]]) -> list[Rule]:
    def confirm(page: Page, end: int) -> int | None:
        if not (found := _VALUE.match(page.text, end)):
            return None
        # Base64 within Base64 shrinks by a quarter each time, so the recursion stays linear.
        if text := blob_text(found[1]):
            for inner in scan(quote(text), page.kind):
                page.keep(Finding(inner.cls, inner.rule, *found.span(1), inner.value, inner=inner))
        return found.end()

    return [Rule(rb'"blob\\*"\s*:', confirm)]
