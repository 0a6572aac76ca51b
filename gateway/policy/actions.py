"""What happens to each class of data that a message holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from schemas.classes import DEEP_CLASSES, Action
from schemas.events import STRENGTH, Decision
from schemas.globs import Globs

DECISIONS: Mapping[Action, Decision] = {
    "pass": "pass",
    "redact": "redact",
    "pseudonymize": "redact",
    "block": "block",
}


class Ruling(NamedTuple):
    action: Action
    key: str  # the configuration key that says so; empty for a default


PASS = Ruling("pass", "")


@dataclass(frozen=True)
class Clearance:
    """What happens to each class in one direction."""

    rulings: Mapping[str, Ruling]
    key: str  # where a change would go
    ignored_rules: Globs[None] | None = None

    def ruling(self, cls: str, rule: str = "") -> Ruling:
        if self.ignored_rules and rule in self.ignored_rules:
            return PASS
        return self.rulings.get(cls, PASS)

    def decide(self, found: Iterable[tuple[str, str]]) -> tuple[Decision, str]:
        """The strongest decision for these classes and rules, and the class that calls for it."""
        decisions = [(DECISIONS[self.ruling(cls, rule).action], cls) for cls, rule in found]
        return max(decisions, key=lambda pair: STRENGTH[pair[0]], default=("pass", ""))

    @cached_property
    def cleared(self) -> list[str]:
        """The deep tier's classes that the reader may see, so that finding them later is no alarm."""
        return [cls for cls in DEEP_CLASSES if self.ruling(cls).action == "pass"]


# For a message that is inspected only to be recorded.
RECORD_ONLY = Clearance({}, "")
