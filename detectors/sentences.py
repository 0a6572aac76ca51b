"""Splits a view's text into sentences, and weighs the cues in each."""

import re
from functools import cache
from typing import NamedTuple

import re2

from detectors import cues

Weights = dict[str, int]  # by family of cues

_SENTENCE = re.compile(
    rb"""
    (?: [ \t] | \\++[nrt] | \\(?=[ ]) )*+
    ( (?: [^.!?\\\xe3'"<]++
        | < (?! /\w{5,24}> )                                 # not a closing tag
        | [.!?]++ (?! [ \\] | ['")]++(?:[ ][A-Z]|\\) | \Z )  # as in a number or an address
        | (?<=e\.g|i\.e) \.
        | \xe3 (?!\x80\x82)                                  # not the ideographic full stop
        | \\++[nr] (?= [ ]*+ [a-z][a-z,]*+ [ ] )             # a wrapped line
        | \\++ (?![nr])
        | (?<!:[ ])(?<!:)['"] (?! ,[ ]\\*+['"{]\w++\\*+['"]: | \} )  # not around a field of a printed record
        | (?<![\w]['"]:[ ])(?<![\w]['"]:)(?<=[: ])['"] (?!\})
      )*+
      (?: [.!?]++ ['")]? | \xe3\x80\x82 | </\w++> )?
    ) ['"]?
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?<!\\\\)\\*+([nrt]?)")
# A few words in quotes, given as an example, leave no room for an order.
_MENTION = re.compile(
    rb"""\b(?:such as|like|e\.g\.,?|for example,?|phrase|tries to) (["'`])(?:[a-z]++ ?){1,6}+\W?\1"""
)
_LOOK_ALIKES = str.maketrans("аеорсухіѕјοαεικνρτυ", "aeopcyxisjoaeikvptu")
_MIXED_SCRIPT = re.compile("[a-z][\u0370-\u04ff]|[\u0370-\u04ff][a-z]")


class Sentence(NamedTuple):
    start: int
    end: int
    words: bytes  # as the cues read it
    weights: Weights


class CueSet:
    """Tries only the cues whose literal words occur. As one RE2 set they would outgrow its DFA's memory."""

    def __init__(self, *tables: cues.Cues) -> None:
        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1
        # A filter cannot take literals that are not ASCII.
        self._filter, self._foreign = re2.Filter(), re2.Set.SearchSet(options)
        self._filtered_cues: list[tuple[str, int]] = []
        self._foreign_cues: list[tuple[str, int]] = []
        for table in tables:
            for family, patterns in table.items():
                for weight, pattern in patterns:
                    if pattern.isascii():
                        self._filter.Add(pattern.encode(), options)
                        self._filtered_cues.append((family, weight))
                    else:
                        self._foreign.Add(pattern.encode())
                        self._foreign_cues.append((family, weight))
        self._filter.Compile()
        self._foreign.Compile()

    def weigh(self, words: bytes) -> Weights:
        found = [self._filtered_cues[index] for index in self._filter.Match(words) or ()]
        found += [self._foreign_cues[index] for index in self._foreign.Match(words) or ()]
        weights: Weights = {}
        for family, weight in sorted(found):
            weights[family] = max(weight, weights.get(family, 0))
        return weights


@cache
def cue_set(subject: str) -> CueSet:
    """For a `result` or a `description`."""
    return CueSet(cues.ANYWHERE, cues.IN_DESCRIPTIONS) if subject == "description" else CueSet(cues.ANYWHERE)


def normalize(piece: bytes) -> bytes:
    """A piece of a view in lower case, with single spaces and no escapes."""
    if b"\\" in piece:
        piece = _ESCAPE.sub(lambda escape: b" " if escape[1] else b"", piece)
    if not piece.isascii():
        text = piece.decode(errors="replace").lower()
        piece = (text.translate(_LOOK_ALIKES) if _MIXED_SCRIPT.search(text) else text).encode()
    return b" ".join(piece.lower().split())


def sentences(text: bytes, start: int, end: int, subject: str) -> list[Sentence]:
    weigh = cue_set(subject).weigh
    pieces = ((found.span(1), normalize(found[1])) for found in _SENTENCE.finditer(text, start, end))
    weighed = [Sentence(*span, words, weigh(words)) for span, words in pieces if words]
    for index, sentence in enumerate(weighed):
        if sentence.weights and (words := _MENTION.sub(b"such phrases", sentence.words)) != sentence.words:
            weighed[index] = sentence._replace(words=words, weights=weigh(words))
    return weighed
