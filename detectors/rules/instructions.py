"""Instructions planted for the model: found by their cues, or by being hidden from people."""

import re
from collections.abc import Iterator, Sequence
from typing import Final

from detectors.injection import cues, word_model
from detectors.injection.extent import around, instructions, strongest
from detectors.injection.sentences import Sentence, sentences
from detectors.scan import Scan, Trigger, match_length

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
    model = word_model.shipped(subject)
    for index, sentence in enumerate(text):
        least = 0 if subject != "result" else _MARGIN_WITH_A_CUE if sentence.weights else _MARGIN_WITH_NONE
        if word_model.worth_scoring(sentence) and model.margin(text, index) > least:
            yield index


def _examine(scan: Scan, start: int, end: int, subject: str) -> None:
    text = sentences(scan.text, start, end, subject)
    for family, first, last in instructions(text):
        scan.add_anywhere("injection", f"injection.{family}", text[first].start, text[last].end)
    for first, last in around(text, _suspects(text, subject)):
        scan.add_anywhere("injection", "injection.wording", text[first].start, text[last].end)


def _near_trigger(scan: Scan, end: int) -> int | None:
    if scan.kind == "description":
        return len(scan.text)
    left = scan.backwards(end, _GLANCE)
    if _REST_OF_WORD.match(left) and (word := _REST_OF_WORD.match(scan.text, end)):
        return word.end()  # a key, or a value such as a role
    closing = _CLOSES_VALUE.search(scan.text, end, end + 2 * _GLANCE)
    start, stop = end - match_length(_TO_OPENING, left), closing.start() if closing else end + 2 * _GLANCE
    glance = sentences(scan.text, start, stop, "result")
    if sum(strongest(glance).values()) < cues.FAIR and not [*_suspects(glance, "result")]:
        return min(stop, end + _GLANCE)
    string = scan.structure.region_at(end - 1)
    start, stop = max(string.start, end - _REGION), min(string.end, end + _REGION)
    if start > string.start and (word := _WORD_BREAK.search(scan.text, start, end)):
        start = word.end()
    _examine(scan, start, stop, "result")
    return stop if stop == string.end else stop - _OVERLAP


# Tag characters spell ASCII that no screen shows. Their one honest use, a region's flag, takes at most seven.
_TAGS = rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]|\\{1,64}u[dD][bB]40\\{1,64}u[dD][cC][0-7][0-9a-fA-F]){8,}+"
_OVERRIDE = rb'(?:\xe2\x80\xae|\\{1,64}u202[eE])[^"\\]++'
_HIDDEN = {False: re.compile(_TAGS), True: re.compile(_TAGS + b"|" + _OVERRIDE)}


def sweep(scan: Scan) -> None:
    """Finds text that is hidden from people, and reads every string of a tool's definition."""
    in_description, raw = scan.kind == "description", scan.raw
    if scan.decoded and (in_description or b"\xf3\xa0" in raw or b"b40" in raw or b"B40" in raw):
        for found in _HIDDEN[in_description].finditer(raw):
            scan.add_anywhere("injection", "injection.hidden", *map(scan.decoded.position, found.span()))
    for string in scan.structure.strings() if in_description else ():
        text = scan.text[string.start : string.end]
        if b" " in text or not text.isascii():
            _examine(scan, string.start, string.end, "description")


TRIGGERS = [Trigger(b"(?i)" + cues.TRIGGER.encode(), _near_trigger)]
