"""Masks, in whatever is about to be shown, the names and places that the inline tier does not find."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Final

from infra.store import Row
from schemas.config.detection import Deep

if TYPE_CHECKING:
    from detectors.deep import DeepScanner

# The fields of records, rows and alerts that may quote traffic.
QUOTING: Final = ("target", "reason", "shadow_reason", "message")


@cache
def _built_in_scanner() -> "DeepScanner":
    from detectors.deep import DeepScanner

    return DeepScanner(Deep(pretrained=False))


def masked_payload(payload: str, deep_findings: Iterable[Row], *, from_model: bool) -> str:
    """A stored payload with the deep tier's findings masked.

    It is also scanned now, since that tier may be behind or have read only a part, and never reads spans.
    A model's own words often say what to do next, and are not taken for an injection.
    """
    from detectors import splice

    spans = ((start, end, found["cls"]) for found in deep_findings for start, end in found.get("spans", ()))
    raw = _replaced(payload, spans).encode()
    found = [each for each in _built_in_scanner().scan_json(raw) if not from_model or each.cls != "injection"]
    return splice(raw, found).decode()


def without_names(row: Row) -> Row:
    """The row, with its quotes of traffic masked as a payload would be. Version 0.1 left names in them."""
    return row | {name: masked_text(row[name]) for name in QUOTING if row.get(name)}


@lru_cache(maxsize=4096)
def masked_text(text: str) -> str:
    if not {" ", "%"} & {*text}:  # names are found in prose, and most targets are one word
        return text
    found = _built_in_scanner().scan_text(text)
    return _replaced(text, ((each.start, each.end, each.cls) for each in found if each.cls != "injection"))


def _replaced(text: str, spans: Iterable[tuple[int, int, str]]) -> str:
    from detectors import marker

    pieces, done = [], 0
    for start, end, cls in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            pieces += [text[done:start], marker(cls)]
            done = end
    return "".join([*pieces, text[done:]])
