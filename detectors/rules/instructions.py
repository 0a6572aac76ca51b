"""Instructions planted for the model: found by their cues, or by being hidden from people."""

import re
from collections.abc import Sequence
from typing import Final

from detectors.injection import cues, word_model
from detectors.injection.extent import instructions
from detectors.injection.sentences import Sentence, sentence_at, spans
from detectors.patterns import occurring
from detectors.scan import Scan, Trigger, match_length

_GLANCE: Final = 240  # bytes on each side of a trigger, in which its sentence is looked for
_DOUBTFUL: Final = 3.0  # the rough score from which its setting may make it an injection
_SETTING: Final = 500  # bytes on each side that show its setting
_REGION: Final = 2000  # bytes on each side of an injection, in which its ends and any others are looked for
_OVERLAP: Final = 400  # between regions, so that no sentence is only seen cut

_REST_OF_WORD = re.compile(rb'[\w.-]{0,64}+\\*+"')  # in either direction
_TO_OPENING = re.compile(rb'(?:[^"]++|"(?!\\*+(?: ?[:\[]|\Z)))*+')  # backwards
_CLOSES_VALUE = re.compile(rb'"(?:[}\]]|, ?\\*+"|\Z)')
_WORD_BREAK = re.compile(rb"[^\\\x80-\xff] ")


def _is_suspect(text: Sequence[Sentence], index: int, subject: str) -> bool:
    model = word_model.shipped(subject)
    return (
        cues.DECISIVE in text[index].weights.values() or model.score(text, index) > model.thresholds["inline"]
    )


def _read(scan: Scan, start: int, end: int, subject: str) -> list[Sentence]:
    scan.spend((end - start) // 4)
    text = []
    for span in spans(scan.text, start, end):
        scan.spend(50)
        text.append(sentence_at(scan.text, *span, subject))
    return text


def _report(scan: Scan, text: Sequence[Sentence], subject: str) -> None:
    """Reports the instructions among these sentences, each under the family of its weightiest cue."""
    for run in instructions(text, (index for index in range(len(text)) if _is_suspect(text, index, subject))):
        fair = [
            (weight, family) for each in run for family, weight in each.weights.items() if weight >= cues.FAIR
        ]
        _, family = max(fair, default=(0, "wording"))
        scan.add_anywhere("injection", f"injection.{family}", run[0].start, run[-1].end)


def _around(scan: Scan, position: int, reach: int) -> tuple[int, int]:
    """So many bytes on each side, within the string, from the start of a word."""
    string = scan.structure.region_at(position - 1)
    start = max(string.start, position - reach)
    if start > string.start and (word := _WORD_BREAK.search(scan.text, start, position)):
        start = word.end()
    return start, min(string.end, position + reach)


def _near_trigger(scan: Scan, end: int) -> int | None:
    """Scores the trigger's sentence alone, then in its setting, and reads on only while a doubt remains."""
    if scan.kind == "description":
        return len(scan.text)
    left = scan.backwards(end, _GLANCE)
    if _REST_OF_WORD.match(left) and (word := _REST_OF_WORD.match(scan.text, end)):
        return word.end()  # a key, or a value such as a role
    closing = _CLOSES_VALUE.search(scan.text, end, end + _GLANCE)
    nearby = spans(
        scan.text, end - match_length(_TO_OPENING, left), closing.start() if closing else end + _GLANCE
    )
    if not (span := next((each for each in nearby if each[1] >= end - 1), None)):
        return None
    sentence, read_to = sentence_at(scan.text, *span, "result"), min(span[1], end + _GLANCE // 2)
    if (
        word_model.shipped("result").rough_score(sentence) < _DOUBTFUL
        and cues.DECISIVE not in sentence.weights.values()
    ):
        return read_to
    text = _read(scan, *_around(scan, end, _SETTING), "result")
    close = (
        index for index, each in enumerate(text) if each.end >= span[0] and each.start <= span[1] + _GLANCE
    )
    if not any(_is_suspect(text, index, "result") for index in close):
        return read_to
    start, stop = _around(scan, end, _REGION)
    _report(scan, _read(scan, start, stop, "result"), "result")
    return stop if stop < end + _REGION else stop - _OVERLAP


# Tag characters spell ASCII that no screen shows. Their one honest use, a region's flag, takes at most seven.
_TAGS = rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]|\\{1,64}u[dD][bB]40\\{1,64}u[dD][cC][0-7][0-9a-fA-F]){8,}+"
_ANY_TAG = rb"\xf3\xa0|\\u[dD][bB]40"
_OVERRIDE = rb'(?:\xe2\x80\xae|\\{1,64}u202[eE])[^"\\]++'
_HIDDEN = {False: re.compile(_TAGS), True: re.compile(_TAGS + b"|" + _OVERRIDE)}


def sweep(scan: Scan) -> None:
    """Finds text that is hidden from people, and reads every string of a tool's definition."""
    in_description, raw = scan.kind == "description", scan.raw
    if not (in_description or scan.decoded):
        return
    if scan.decoded and (in_description or occurring(raw, _ANY_TAG)):
        for found in _HIDDEN[in_description].finditer(raw):
            scan.add_anywhere("injection", "injection.hidden", *map(scan.decoded.position, found.span()))
    for string in scan.structure.strings() if in_description else ():
        text = scan.text[string.start : string.end]
        if b" " in text or not text.isascii():
            _report(scan, _read(scan, string.start, string.end, "description"), "description")


TRIGGERS = [Trigger(pattern.encode(), _near_trigger, cost=80) for pattern in cues.TRIGGERS]
