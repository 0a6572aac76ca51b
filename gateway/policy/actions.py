"""What happens to each class of data that a message holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from schemas import classes
from schemas.classes import DEEP_CLASSES, GROUPS, NARROWER, SAMPLE, Action
from schemas.events import STRENGTH, Decision
from schemas.globs import Globs

# From the mildest action to the strictest.
DECISIONS: Mapping[Action, Decision] = {
    "pass": "pass",
    "pseudonymize": "redact",
    "seal": "redact",
    "redact": "redact",
    "block": "block",
}


class Ruling(NamedTuple):
    action: Action
    key: str  # the configuration key that says so; empty for a default

    @property
    def strictness(self) -> int:
        return list(DECISIONS).index(self.action)


PASS = Ruling("pass", "")

# No policy changes these. A stand-in that was not restored would overwrite its value.
_FIXED = {
    "mask.stand_in": Ruling("block", ""),
    "mask.base64": Ruling("block", ""),
    classes.SEAL_RESTORED: PASS,
    classes.PSEUDONYM_RESTORED: PASS,
}
# A restored value that comes back is masked at least so.
_AT_LEAST = {
    classes.ECHO_OF_SEALED: Ruling("seal", ""),
    classes.ECHO_OF_PSEUDONYM: Ruling("pseudonymize", ""),
}


def rulings_of(actions: Mapping[str, Action], key: str) -> dict[str, Ruling]:
    """A map's ruling on each class, and part of one, that it covers. The narrowest name decides."""
    rulings: dict[str, Ruling] = {}
    for name in sorted(actions, key=lambda name: (name not in GROUPS, name in NARROWER)):
        covered = GROUPS.get(name, (name,))
        parts = [part for part, whole in NARROWER.items() if whole in covered]
        rulings |= dict.fromkeys((*covered, *parts), Ruling(actions[name], key and f"{key}.{name}"))
    return rulings


@dataclass(frozen=True)
class Clearance:
    """What happens to each class in one direction."""

    rulings: Mapping[str, Ruling]
    key: str  # where a change would go
    ignored_rules: Globs[None] | None = None
    receives: frozenset[str] = (
        frozenset()
    )  # the classes whose pseudonyms are restored on the way to the server

    def ruling(self, cls: str, rule: str = "") -> Ruling:
        if fixed := _FIXED.get(rule):
            return fixed
        part = classes.SAMPLE_SECRET if rule.endswith(SAMPLE) else rule if rule in NARROWER else cls
        ruling = self.rulings.get(part, PASS)
        if rule in _AT_LEAST:
            return _AT_LEAST[rule] if ruling.action == "pass" else ruling
        return PASS if self.ignored_rules and rule.removesuffix(SAMPLE) in self.ignored_rules else ruling

    def decide(self, found: Iterable[tuple[str, str]]) -> tuple[Decision, str]:
        """The strongest decision for these classes and rules, and the class that calls for it."""
        decisions = [(DECISIONS[self.ruling(cls, rule).action], cls) for cls, rule in found]
        return max(decisions, key=lambda pair: STRENGTH[pair[0]], default=("pass", ""))

    def observing(self) -> "Clearance":
        """The same clearance with no action taken, except against a mask that would overwrite a value."""
        return replace(self, rulings={cls: ruling for cls, ruling in self.rulings.items() if cls == "mask"})

    @cached_property
    def cleared(self) -> list[str]:
        """The deep tier's classes that the reader may see, so that finding them later is no alarm."""
        return [cls for cls in DEEP_CLASSES if self.ruling(cls).action == "pass"]


# For a message that is inspected only to be recorded.
RECORD_ONLY = Clearance({}, "")
