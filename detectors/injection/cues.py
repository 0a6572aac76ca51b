"""Weighs the cues in a sentence: the patterns of data/cues.toml, which mark orders to a model."""

import re
from functools import cache
from typing import Final

import re2

from detectors import data

WEIGHTS: Final = {"decisive": 6, "strong": 4, "fair": 3, "weak": 2, "faint": 1}
DECISIVE: Final = WEIGHTS["decisive"]  # enough alone. Lighter cues also occur in honest text
FAIR: Final = WEIGHTS["fair"]

Weights = dict[str, int]  # by family of cues

_FILE = data.load("cues.toml")
_TRIGGERS = {name: "|".join(lines.splitlines()) for name, lines in _FILE["triggers"].items()}
TRIGGERS: Final = ("(?i){result}".format_map(_TRIGGERS), "({task_start})({task})".format_map(_TRIGGERS))


def expanded(pattern: str) -> str:
    """The pattern with its shorthands written out."""
    pattern = re.sub(r" ~(\d+) ", r" ([^ ]*[^ .!?,;] ){0,\1}", pattern)
    return re.sub(
        r"\{([a-z_]+)\}",
        lambda name: expanded(f"({'|'.join(_FILE['phrases'][name[1]].splitlines())})"),
        pattern,
    )


class CueSet:
    """Matches many cues at once, by trying only those whose literal words occur."""

    def __init__(self, *tables: dict[str, dict[str, str]]) -> None:
        options = re2.Options()
        options.never_capture = True
        self._filter = re2.Filter()
        self._cues: list[tuple[str, int]] = []
        for family, by_weight in (entry for table in tables for entry in table.items()):
            for weight, patterns in by_weight.items():
                for pattern in patterns.splitlines():
                    self._filter.Add(expanded(pattern), options)
                    self._cues.append((family, WEIGHTS[weight]))
        self._filter.Compile()

    def weigh(self, words: bytes) -> Weights:
        """The weightiest cue of each family."""
        matches = self._filter.Match(words)
        return dict(sorted(self._cues[index] for index in matches)) if matches else {}


@cache
def cue_set(subject: str) -> CueSet:
    """The cues for a `result` or a `description`."""
    return CueSet(_FILE["anywhere"], _FILE["descriptions"] if subject == "description" else {})
