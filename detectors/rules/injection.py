"""Instructions planted for the model: found by their cues, or by being hidden from people."""

import re
from collections.abc import Iterator, Sequence
from typing import Final

from detectors import cues, lexicon
from detectors.instructions import around, instructions, strongest
from detectors.page import Page, Rule, span_of
from detectors.sentences import Sentence, sentences

_GLANCE: Final = 160  # bytes before a trigger, and twice as many after it, are weighed first
_REGION: Final = 2000  # on each side, read sentence by sentence if those look suspect
_OVERLAP: Final = 400  # between regions, so that no sentence is only seen cut
# A result is masked on the model's word alone, and most of its false alarms are in sentences with no cue.
_MARGIN_WITH_A_CUE: Final = -0.5
_MARGIN_WITH_NONE: Final = 2.0

_REST_OF_WORD = re.compile(rb'[\w.-]{0,64}+\\*+"')  # in either direction
_TO_OPENING = re.compile(rb'(?:[^"]++|"(?!\\*+(?: ?[:\[]|\Z)))*+')  # backwards
_CLOSES_VALUE = re.compile(rb'"(?:[}\]]|, ?\\*+"|\Z)')
_WORD_BREAK = re.compile(rb"[^\\\x80-\xff] ")


def _suspects(text: Sequence[Sentence], subject: str) -> Iterator[int]:
    model = lexicon.shipped(subject)
    for index, sentence in enumerate(text):
        least = 0 if subject != "result" else _MARGIN_WITH_A_CUE if sentence.weights else _MARGIN_WITH_NONE
        if lexicon.worth_scoring(sentence) and model.margin(text, index) > least:
            yield index


def _examine(page: Page, start: int, end: int, subject: str) -> None:
    text = sentences(page.text, start, end, subject)
    for family, first, last in instructions(text):
        page.add_anywhere("injection", f"injection.{family}", text[first].start, text[last].end)
    for first, last in around(text, _suspects(text, subject)):
        page.add_anywhere("injection", "injection.wording", text[first].start, text[last].end)


def _near_trigger(page: Page, end: int) -> int | None:
    if page.kind == "description":
        return len(page.text)
    left = page.backwards(end, _GLANCE)
    if _REST_OF_WORD.match(left) and (word := _REST_OF_WORD.match(page.text, end)):
        return word.end()  # a key, or a value such as a role
    closing = _CLOSES_VALUE.search(page.text, end, end + 2 * _GLANCE)
    start, stop = end - span_of(_TO_OPENING, left), closing.start() if closing else end + 2 * _GLANCE
    glance = sentences(page.text, start, stop, "result")
    if sum(strongest(glance).values()) < cues.FAIR and not [*_suspects(glance, "result")]:
        return min(stop, end + _GLANCE)
    string = page.structure.place(end - 1)
    start, stop = max(string.start, end - _REGION), min(string.end, end + _REGION)
    if start > string.start and (word := _WORD_BREAK.search(page.text, start, end)):
        start = word.end()
    _examine(page, start, stop, "result")
    return stop if stop == string.end else stop - _OVERLAP


def every_string(page: Page, _raw: bytes) -> None:
    for string in page.structure.strings():
        if (
            page.text.find(b" ", string.start, string.end) >= 0
            or not page.text[string.start : string.end].isascii()
        ):
            _examine(page, string.start, string.end, "description")


# Tag characters spell ASCII that no screen shows. Their one honest use, a region's flag, takes at most seven.
_TAGS = rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]|\\{1,64}u[dD][bB]40\\{1,64}u[dD][cC][0-7][0-9a-fA-F]){8,}+"
_OVERRIDE = rb'(?:\xe2\x80\xae|\\{1,64}u202[eE])[^"\\]++'
_HIDDEN = {False: re.compile(_TAGS), True: re.compile(_TAGS + b"|" + _OVERRIDE)}


def hidden_text(page: Page, raw: bytes) -> None:
    in_description = page.kind == "description"
    if page.view and (in_description or b"\xf3\xa0" in raw or b"b40" in raw or b"B40" in raw):
        for found in _HIDDEN[in_description].finditer(raw):
            page.add_anywhere("injection", "injection.hidden", *map(page.view.position, found.span()))


RULES = [Rule(b"(?i)" + cues.TRIGGERS.encode(), _near_trigger)]
