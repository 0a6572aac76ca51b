"""Settings of the detectors."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, ValidationInfo, model_validator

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
            f"is not an RE2 pattern ({cause}). RE2 runs in linear time, "
            f"so it has no lookaround or backreferences"
        ) from None


def _usable(pattern: str) -> str:
    if compile_pattern(pattern).search(b""):
        raise ValueError("matches empty text, so it would match everywhere. Use + in place of *")
    return pattern


def _has_a_letter(name: str) -> str:
    if not any(map(str.isalnum, name)):
        raise ValueError("must hold a letter or a digit")
    return name


def _folder_from_config(model: str, info: ValidationInfo) -> str:
    folder: Path = (info.context or {}).get("folder", Path.cwd()) / Path(model).expanduser()
    return str(folder) if model.startswith((".", "~")) or folder.is_dir() else model


Model = Annotated[str, AfterValidator(_folder_from_config)]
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
    """The deep tier, which finds places, the less plain names, and subtler injections."""

    pretrained: bool | None = None
    """Use pretrained models in place of the built-in classifier. Absent: if the `deep` extra is installed."""
    names_model: Model = "dslim/bert-base-NER"
    """A BERT token classifier in safetensors: its name on the model hub, or a folder such as `./ner`."""
    encoder_model: Model = "sentence-transformers/all-MiniLM-L6-v2"
    """Where the sentence encoder is. The shipped head fits only this model, so give a copy of it."""
    injection_classifier: str | None = Field(None, pattern=r"^[\w.]+:[\w.]+$")
    """Your own, as `module:function`. It takes a list of sentences and returns a probability for each."""
    threads: int = Field(1, ge=1, le=256)
    """For each pretrained model."""
    max_bytes: int = Field(256 * 1024, ge=1024)
    """The processors classify a longer payload in part."""
    max_lag_seconds: float = Field(30, gt=0)
    """Past this, the processors catch up: they read each payload's start, with the built-in classifier."""


class Mask(Section):
    """What a marker still shows of a redacted value, made by one of Presidio's operators."""

    type: Annotated[Literal["mask", "hash"], AnyCase]
    """`mask` stars out all but the end. `hash` gives a keyed digest, equal for equal values."""
    keep_last: int = Field(4, ge=0, le=16)
    """With `mask`: how many letters and digits stay. Never more than half do."""
