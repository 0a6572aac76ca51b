"""The plain cases of names in free text: two capitalized words, or one after a title or a greeting."""

import re
from typing import Final

from detectors import name_model
from detectors.scan import Scan, Trigger
from schemas.classes import PERSON_IN_PROSE

THRESHOLD: Final = 1.0  # stricter than the deep tier's, since these findings are masked

# Backwards from a run's second word, over any particles, to the start of its first.
_FIRST_WORD = re.compile(rb" (?:[a-z]{1,3} ){0,2}\.?(?:(?![nrt]\\)[A-Za-z\x80-\xff]|['-](?=[a-z]*+[A-Z]))++")
# What a form or a schema suggests. Masked, it would come back as the person's answer.
_DEFAULT = (b'"default":"', b'"default": "')


def _report_run(scan: Scan, start: int) -> int | None:
    if scan.kind == "description":
        return len(scan.text)  # a tool's capitalized words are products and examples
    if start < scan.claimed:
        return scan.claimed  # its field has given it away
    if not (run := name_model.RUN.match(scan.text, start)):
        return None
    if scan.before(start, 12).endswith(_DEFAULT):
        return run.end()
    if scored := name_model.shipped().scores(scan.text, *run.span()):
        scan.spend(20)
        if name := name_model.name_among(scored, THRESHOLD):
            for span in name_model.mentions(scan.text, name):
                scan.add("person", PERSON_IN_PROSE, *span)
    return run.end()


def _at_second_word(scan: Scan, end: int) -> int | None:
    """The trigger ends with a word's capital, and the run begins with the capitalized word before it."""
    second = end - (1 if scan.text[end - 1] < 128 else 2)
    first = _FIRST_WORD.match(scan.backwards(second, 64))
    return _report_run(scan, second - first.end()) if first else None


# Hyperscan skips quickly to the next capital only while these stay few and simple.
_BEYOND_ASCII = rb"(?:\xc3[\x80-\x9e]|[\xc4\xc5].|\xd0[\x90-\xaf])"
_CAPITAL = rb"(?:[A-Z]|%b)" % _BEYOND_ASCII
_TWO_WORDS = (
    rb"[A-Z](?:[a-z]+|\.) [A-Z]",
    rb"[A-Z\xc3-\xc5\xd0][a-z\x80-\xff]*(?:[\x80-\xbf][a-z]* [A-Z]| %b)" % _BEYOND_ASCII,
    rb"(?:(?:[MDS]r[sa]?|Ms|Prof)\.| (?:v[ao]n|d[aeiu]|del|de[nr]|l[ae]|bin|al)) " + _CAPITAL,
)
_INTRODUCED = rb"(?:(?:[Tt]hanks|[Rr]egards|Best|Cheers|Sincerely),(?: |\\+n)+|name is )[A-Z]"

TRIGGERS = [
    *(Trigger(pattern, _at_second_word) for pattern in _TWO_WORDS),
    Trigger(_INTRODUCED, lambda scan, end: _report_run(scan, end - 1)),
]
