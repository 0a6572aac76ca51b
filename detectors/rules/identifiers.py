"""Dates of birth, and passport, bank account and national id numbers, as data/identifiers.toml lists them."""

import importlib
import re
from functools import cached_property, partial

from msgspec import Struct

from detectors import data
from detectors.rules.labels import Label, label_before
from detectors.rules.numbers import ALONE
from detectors.scan import Scan, Trigger

_FILE = data.load("identifiers.toml")
_FILLERS = "|".join(_FILE["fillers"].split()).encode()
# From a label to its value: punctuation, markup, a remark in brackets, and a few words such as `number is`.
_GAP = re.compile(
    rb"(?i)(?![a-z]{3}(?<!num))(?:\([A-Za-z /.-]{1,24}\)|</?(?:t[dh]|d[dt]|b|strong|span|id)>"
    rb"|:[ *]*+(?:\\++[rn])++|\\++t"
    rb'|\\*+"|(?:%b)(?![a-z\d])|[^\w\\{}]|_){0,48}+' % _FILLERS
)
_ENDS = rb"(?![A-Za-z0-9_@]|[./-]\d)"


class Identifier(Struct, dict=True):
    """One entry of the file, which explains these fields."""

    cls: str
    name: str
    labels: str
    value: str
    checksum: str = ""
    unlabelled: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        return re.compile(b"(?:%b)%b" % ("|".join(self.value.splitlines()).encode(), _ENDS))

    @property
    def rule(self) -> str:
        return f"{self.cls}.{self.name}"

    def holds(self, value: bytes) -> bool:
        """Whether the checksum is right, if there is one."""
        if not self.checksum:
            return bool(value.strip(b"0 -"))
        return bool(
            importlib.import_module(f"stdnum.{self.checksum}").is_valid(re.sub(r"[ .]", "", value.decode()))
        )

    def accepts(self, value: str) -> bool:
        spelled = value.encode(errors="replace")
        return bool(self.pattern.fullmatch(spelled)) and self.holds(spelled)

    def report_at(self, scan: Scan, start: int) -> bool:
        found = self.pattern.match(scan.text, start)
        if not found or not self.holds(found[0]):
            return False
        claimed = scan.claimed
        scan.add_number(self.cls, self.rule, *found.span())
        scan.claimed = claimed  # the digits may still prove to be a card's or an IBAN's
        return True


IDENTIFIERS = [
    Identifier(cls, name, **entry)
    for cls, entries in _FILE["classes"].items()
    for name, entry in entries.items()
]
# Under a label such as `national id`, any country's number may stand.
BY_LABELS = {each.labels: [each] for each in IDENTIFIERS}
BY_LABELS[_FILE["any_national_id"]] = [each for each in IDENTIFIERS if each.cls == "national_id"]


def label_pattern(labels: str) -> str:
    """A pattern for any of the labels, however their words are joined."""
    joined = "|".join(labels.split()).replace("_", "[ _.-]?")
    return re.sub(r"\\b(?=[a-z])", lambda _: r"(?:\b|_|\\[nt])", joined)  # a line break ends with a letter


def _after_label(candidates: list[Identifier], scan: Scan, end: int) -> None:
    start = end + scan.length_of(_GAP, end)
    if start > end or scan.text[end - 1] > 127:  # Chinese needs no gap
        any(each.report_at(scan, start) for each in candidates)


_DISTINCTIVE = [each for each in IDENTIFIERS if each.unlabelled]
_ANY_DISTINCTIVE = re.compile(ALONE + b"(?:%b)" % b"|".join(each.pattern.pattern for each in _DISTINCTIVE))


def _unlabelled(scan: Scan, end: int) -> None:
    for found in _ANY_DISTINCTIVE.finditer(scan.text, max(0, end - 22), end + 16):
        if label_before(scan, found.start()) not in (Label.SERIAL, Label.OTHER, Label.PHONE):
            any(each.report_at(scan, found.start()) for each in _DISTINCTIVE)


TRIGGERS = [
    *(
        Trigger(
            f"(?i){label_pattern(labels)}".encode(),
            partial(_after_label, candidates),
            cost=15 * len(candidates),
        )
        for labels, candidates in BY_LABELS.items()
    ),
    *(Trigger(pattern.encode(), _unlabelled, cost=40) for pattern in _FILE["unlabelled"]),
]
