"""Keeps a masked result valid: clients reject structured output that does not fit the tool's schema."""

import re
from typing import TYPE_CHECKING, Any

import orjson

from detectors import Finding, splice
from gateway.inspection.inspector import Inspection, Replacement
from gateway.protocol.jsontext import get, parse_tolerantly, text_at
from gateway.refusal import Refusal

if TYPE_CHECKING:
    from jsonschema_rs import Validator

# Only these keywords can tell one string from another.
_CONSTRAINS_TEXT = re.compile(rb'"(?:format|pattern|patternProperties|enum|const|m..Length|uniqueItems)":')
_BY_CLASS = {"email": ("customs-redacted@masked.invalid",), "ip_address": ("0.0.0.0", "::")}
_ANY_CLASS = ("customs-redacted", "https://masked.invalid/customs-redacted")
_MAX_ROUNDS = 7
_MAX_SHAPES = 100


class OutputSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        from schemas.validation import compile_schema

        self._validator: Validator = compile_schema(schema, look_around=True)
        self._constrains_text = _CONSTRAINS_TEXT.search(orjson.dumps(schema)) is not None

    def fit(self, inspection: Inspection) -> Refusal | None:
        """Swap the masks that the schema rejects for plainer ones, alike in every copy of the value.

        Gives a refusal that carries the masked output as text when no mask fits.
        """
        if not (self._constrains_text or any(finding.bare for finding, _ in inspection.replacements)):
            return None
        attempts: dict[tuple[str, bool], int] = {}
        replacements, wire = inspection.replacements, inspection.wire
        for _ in range(_MAX_ROUNDS):
            output = _output_of(wire)
            if self._validator.is_valid(output):
                inspection.wire = wire
                return None
            if wire is inspection.wire and not self._validator.is_valid(_output_of(inspection.original)):
                return None  # the server's own fault, which no mask can mend
            rejected = repr([error.instance for error in self._validator.iter_errors(output)])
            # A class moves on as a whole, so that the rounds do not grow with the findings.
            masks = {(f.cls, f.bare, str(text).partition(f"{f.cls}:")[0]) for f, text in replacements}
            for kind in {(cls, bare) for cls, bare, text in list(masks)[:_MAX_SHAPES] if text in rejected}:
                attempts[kind] = attempts.get(kind, -1) + 1
            replacements = [_swapped(replacement, attempts) for replacement in inspection.replacements]
            wire = splice(inspection.original, replacements)
        reason = f"no mask for {', '.join(inspection.classes)} fits the tool's outputSchema"
        output = text_at(inspection.wire, ("result", "structuredContent")).decode(errors="replace")
        return Refusal(
            "results.schema",
            reason,
            for_model=True,
            attachment=f". The call succeeded, and its masked output is: {output}",
            decision="redact",
        )


def _output_of(reply: bytes) -> Any:
    return get(parse_tolerantly(reply), "result", "structuredContent")


def _swapped(replacement: Replacement, attempts: dict[tuple[str, bool], int]) -> Replacement:
    finding = replacement[0]
    if (attempt := attempts.get((finding.cls, finding.bare))) is None:
        return replacement
    candidates = (
        (None, 0) if finding.bare else (*_BY_CLASS.get(finding.cls, ()), *_ANY_CLASS, _blank(finding))
    )
    return finding, candidates[min(attempt, len(candidates) - 1)]


def _blank(finding: Finding) -> str:
    """The value's punctuation alone, such as 000-00-0000, for a field with a pattern."""
    return re.sub(r"[^\W\d]", "X", re.sub(r"\d", "0", finding.value))
