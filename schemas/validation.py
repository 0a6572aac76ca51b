"""JSON Schema validation that fetches nothing, whoever wrote the schema."""

from typing import Any

import jsonschema_rs


def _refuse_reference(uri: str) -> Any:
    raise LookupError(f"{uri} is outside the schema, and is not fetched")


def compile_schema(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Formats are asserted, and patterns run in linear time, so one with look-around is an error."""
    return jsonschema_rs.validator_for(
        schema,
        validate_formats=True,
        retriever=_refuse_reference,
        pattern_options=jsonschema_rs.RegexOptions(),
        mask="the value",
    )
