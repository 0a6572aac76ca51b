"""JSON Schema validation that fetches nothing, whoever wrote the schema."""

from typing import Any

import jsonschema_rs

MAX_BACKTRACKING_STEPS = 100_000


def _refuse_reference(uri: str) -> Any:
    raise LookupError(f"{uri} is outside the schema, and is not fetched")


def compile_schema(schema: dict[str, Any], *, look_around: bool = False) -> jsonschema_rs.Validator:
    """Formats are asserted. Patterns run in linear time or, with `look_around`, in bounded steps."""
    return jsonschema_rs.validator_for(
        schema,
        validate_formats=True,
        retriever=_refuse_reference,
        pattern_options=(
            jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKING_STEPS)
            if look_around
            else jsonschema_rs.RegexOptions()
        ),
        mask="the value",
    )
