"""Settings of the detectors."""

from typing import Annotated

from schemas.classes import Action
from schemas.config.base import AnyCase, Section


class CustomClass(Section):
    """A class of data that is particular to you."""

    patterns: list[str] = []
    """RE2 patterns."""
    words: list[str] = []
    """Whole words or phrases, in any letter case."""
    fields: list[str] = []
    """Names of JSON fields whose values belong to the class."""
    arguments: Annotated[Action, AnyCase] = "block"
    """The default action in arguments."""
    results: Annotated[Action, AnyCase] = "redact"
    """The default action in results."""


class Deep(Section):
    """The deep tier."""
