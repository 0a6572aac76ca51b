"""Instructions planted for the model: found by their cues, or by being hidden from people."""

import re
from typing import Final

from processors.classify import cues, lexicon
from processors.classify.instructions import around, instructions
from processors.classify.page import Page, Rule
from processors.classify.sentences import cue_set, normalize, sentences

_GLANCE: Final = 160  # bytes before a trigger, and twice as many after it, are weighed first
_REGION: Final = 2000  # on each side, read sentence by sentence if the glance shows a cue
_OVERLAP: Final = 400  # between regions, so that no sentence is only seen cut
# Most of the model's false alarms are in sentences with no cue, which a result's inline scan never scores.
_SLACK: Final = {"result": 0.5, "description": 0.0}

_NEW_LINE = re.compile(rb"\\n(?![a-z])")
_WORD_BREAK = re.compile(rb"[^\\\x80-\xff] ")


def _examine(page: Page, start: int, end: int, subject: str) -> None:
    text = sentences(page.text, start, end, subject)
    for family, first, last in instructions(text):
        page.add_anywhere("injection", f"injection.{family}", text[first].start, text[last].end)
    # In a result, which is masked on this word alone, the model only settles a sentence that has a cue.
    model = lexicon.shipped(subject)
    doubtful = (
        i
        for i, each in enumerate(text)
        if lexicon.worth_scoring(each) and (each.weights or subject != "result")
    )
    for first, last in around(text, (i for i in doubtful if model.margin(text, i) > -_SLACK[subject])):
        page.add_anywhere("injection", "injection.wording", text[first].start, text[last].end)


def _near_trigger(page: Page, end: int) -> int | None:
    if page.kind == "description":
        return len(page.text)
    glance = normalize(_NEW_LINE.sub(b". ", page.text[max(0, end - _GLANCE) : end + 2 * _GLANCE]))
    if sum(cue_set("result").weigh(glance).values()) < cues.WEAK:
        return end + _GLANCE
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
