"""NameModel and places without a download: a linear model that judges each capitalized word.

It knows given names, family names, places and ordinary words by list, and has learned what stands around a
name. tests/benchmarks/detection/train_names.py rebuilds it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

from detectors import data
from detectors.names import PARTICLES, TITLES, unaccented


class Entity(NamedTuple):
    cls: str
    rule: str
    start: int
    end: int


_UPPER, _LOWER = "A-ZÀ-ÖØ-ÞČĎĐİŁŘŚŞŠŻŽ", "a-zß-öø-ž"
_WORD = (
    rf"[{_UPPER}](?:(?:rs?|s)\.(?<=Mr\.|Ms\.|Dr\.|rs\.)|[{_LOWER}]++(?:-?[{_UPPER}][{_LOWER}]++)?"
    rf"|'[{_UPPER}][{_LOWER}]++|[{_UPPER}]++|\.(?= ))"
)
_RUN = re.compile(
    rf"(?=[{_UPPER}])(?<![\w/@.#-]){_WORD}(?: (?:(?:{'|'.join(sorted(PARTICLES))}) ){{0,2}}{_WORD}){{0,7}}"
    rf"(?![\w@(]|[./-]\w)"
)
_TOKEN = re.compile(r"[^\W\d_]+|[^\s\d*_]|\n")
_LIVES = re.compile(
    r"\b(?:liv(?:es?|ed|ing)|resid(?:es?|ed|ing)|born|raised|grew up"
    r"|based|moved|relocated) (?:in|to|at|near) \Z"
)

# The sorts of words that are mostly written in lower case and are on no list of names, and a run's ends.
_ORDINARY = frozenset(["C", "C!", "[", "]"])

Candidate = tuple[int, int, list[str]]  # a word's start, end and features


class NameModel:
    def __init__(self, sorts: Mapping[str, str], weights: Mapping[str, float]) -> None:
        """`sorts` gives, for a word in lower case and without accents, a letter for each list that has it."""
        self.sorts, self.weights = sorts, weights

    def runs(self, text: str) -> Iterator[list[Candidate]]:
        """Each run of capitalized words."""
        for run in _RUN.finditer(text):
            start, end = run.span()
            words = run[0].split(" ")
            forms = [unaccented(word).rstrip(".") for word in words]
            sorts = ["[", *map(self._sort, words, forms), "]"]
            if _ORDINARY.issuperset(sorts):
                continue
            before = ["", "", *_TOKEN.findall(text[max(0, start - 24) : start].lower())]
            after = [*_TOKEN.findall(text[end : end + 20].lower()), "", ""]
            beside = [before[-1], *forms, after[0]]
            shared = [f"b {before[-1]}", f"bb {before[-2]}", f"b {before[-2]} {before[-1]}"]
            shared += f"a {after[0]}", f"a {after[0]} {after[1]}", f"z {forms[-1]}", f"zs {sorts[-2]}"
            candidates = []
            for index, word in enumerate(words):
                left, own, right = sorts[index : index + 3]
                features = [own, f"{left} {own}", f"{own} {right}", f"{left} {own} {right}", *shared]
                features += f"w {forms[index]}", f"e {forms[index][-3:]}", f"{own} b {beside[index]}"
                features += f"l {beside[index]}", f"r {beside[index + 2]}"
                candidates.append((start, start + len(word), features))
                start += len(word) + 1
            yield candidates

    def _sort(self, word: str, form: str) -> str:
        if len(form) == 1 or form in TITLES or word in PARTICLES:
            return "initial" if len(form) == 1 else "title" if form in TITLES else "particle"
        return self.sorts.get(form.partition("-")[0], "?") + "!" * word.isupper()

    def find(self, text: str) -> list[Entity]:
        found: list[Entity] = []
        named: set[str] = set()
        for run in self.runs(text):
            if words := self._named(text, run, named):
                found.append(Entity("person", "person.model", words[0][0], words[-1][1]))
                # One who was named in full may be called by either name later.
                named.update(text[start:end] for start, end in words if len(words) > 1 and end - start > 2)
            elif _LIVES.search(text, max(0, run[0][0] - 16), run[0][0]):
                found.append(Entity("location", "location.context", run[0][0], run[-1][1]))
        return found

    def _named(self, text: str, run: Sequence[Candidate], named: set[str]) -> list[tuple[int, int]]:
        bias, weight = self.weights[""], self.weights.get
        return [
            (start, end)
            for start, end, features in run
            if features[0] != "title"
            and (
                sum(map(weight, features, repeat(0.0)), bias) > 0
                or (len(run) == 1 and text[start:end] in named)
            )
        ]


@cache
def shipped() -> NameModel:
    model = data.load("names.json")
    sorts = {word: sort for sort, words in model["sorts"].items() for word in words.split()}
    return NameModel(sorts, model["weights"])
