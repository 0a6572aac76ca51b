"""Settings of the detectors."""

from typing import Annotated, Any, Final, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from schemas.classes import Action
from schemas.config.base import AnyCase, Section

MAX_PATTERN_MEMORY: Final = 64 * 1024 * 1024
MAX_WORDS: Final = 20_000


def compile_pattern(pattern: str) -> Any:
    """For searching UTF-8, with `^` and `$` at every line."""
    import re2

    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, MAX_PATTERN_MEMORY
    try:
        return re2.compile(f"(?m){pattern}".encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "")
        raise ValueError(
            f"is not an RE2 pattern ({cause}). RE2 runs in linear time, so it has no lookaround or backreferences"
        ) from None


def _usable(pattern: str) -> str:
    if compile_pattern(pattern).search(b""):
        raise ValueError("matches empty text, so it would match everywhere. Use + in place of *")
    return pattern


def _has_a_letter(name: str) -> str:
    if not any(map(str.isalnum, name)):
        raise ValueError("must hold a letter or a digit")
    return name


Pattern = Annotated[str, AfterValidator(_usable)]
Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=256)]
FieldName = Annotated[str, StringConstraints(max_length=64), AfterValidator(_has_a_letter)]


class CustomClass(Section):
    """A class of data that is particular to you."""

    patterns: list[Pattern] = []
    """RE2 patterns. `^` and `$` match at the ends of a string and of its lines."""
    words: list[Word] = Field([], max_length=MAX_WORDS)
    """Whole words or phrases, in any letter case."""
    fields: list[FieldName] = []
    """Names of fields and columns whose values belong to the class. `staff_id` also covers `staffId`."""
    arguments: Annotated[Action, AnyCase] = "block"
    """The default action in arguments."""
    results: Annotated[Action, AnyCase] = "redact"
    """The default action in results."""

    @model_validator(mode="after")
    def _finds_something(self) -> Self:
        if not (self.patterns or self.words or self.fields):
            raise ValueError("needs at least one of patterns, words and fields")
        return self


class Deep(Section):
    """The deep tier."""
