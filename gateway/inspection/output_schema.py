"""Keeps a masked result valid, since clients reject structured output that does not fit the tool's schema."""

import re
from typing import Any

import orjson

from gateway.protocol.jsontext import get, parse_tolerantly, text_at
from gateway.refusal import Refusal

_ANY_MASK = {"type": "string", "pattern": r"\[CUSTOMS-"}
_SENSITIVE_FORMATS = ("email", "idn-email", "uri", "uri-reference", "url", "ipv4", "ipv6")
_SENSITIVE_NAME = re.compile(
    r"phone|mobile|fax|card|ssn|social|iban|account_?n|routing|passport|national|tax_?id|birth|dob|pass(?:word|code)|^pin$",
    re.IGNORECASE,
)
_OUTPUT = ("result", "structuredContent")


def admitting_masks(schema: Any, name: str = "") -> Any:
    """The schema, widened so that each field that is likely to be masked also takes a mask."""
    if not isinstance(schema, dict):
        return schema
    widened = dict(schema)
    for keyword, inner in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(inner, dict):
            widened[keyword] = {key: admitting_masks(child, key) for key, child in inner.items()}
        elif keyword in ("anyOf", "allOf", "prefixItems") and isinstance(inner, list):
            widened[keyword] = [admitting_masks(child, name) for child in inner]
        elif keyword in ("items", "additionalProperties"):
            widened[keyword] = admitting_masks(inner, name)
    is_number = "integer" in str(schema.get("type")) or "number" in str(schema.get("type"))
    is_constrained = is_number or not schema.keys().isdisjoint(("format", "maxLength"))
    if (
        "pattern" in schema
        or schema.get("format") in _SENSITIVE_FORMATS
        or (is_constrained and _SENSITIVE_NAME.search(name))
    ):
        return {"anyOf": [widened, _ANY_MASK]}
    return widened


class OutputSchema:
    """A tool's output schema, as agents are served it."""

    def __init__(self, schema: dict[str, Any]) -> None:
        from schemas.validation import compile_schema

        self._validator = compile_schema(schema, look_around=True)
        # Only these keywords can tell one string from another.
        keywords = rb'"(?:format|pattern|patternProperties|propertyNames|enum|const|m..Length|uniqueItems)":'
        self._constrains_text = re.search(keywords, orjson.dumps(schema)) is not None

    def objection(self, original: bytes, masked: bytes, masks_a_number: bool) -> Refusal | None:
        """If masking has made a valid reply invalid, a refusal that gives the model its output as text."""
        if not (self._constrains_text or masks_a_number) or self._fits(masked) or not self._fits(original):
            return None
        output = text_at(masked, _OUTPUT).decode(errors="replace")
        attachment = f". The call succeeded, and its masked output is: {output}"
        reason = "a mask does not fit the tool's outputSchema"
        return Refusal("results.schema", reason, for_model=True, attachment=attachment, decision="redact")

    def _fits(self, reply: bytes) -> bool:
        return self._validator.is_valid(get(parse_tolerantly(reply), *_OUTPUT))
