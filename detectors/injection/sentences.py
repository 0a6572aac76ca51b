"""Splits a decoded message's text into sentences, and weighs the cues in each."""

import re
from typing import NamedTuple

from detectors.injection.cues import Weights, cue_set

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


def normalize(piece: bytes) -> bytes:
    """A piece of a decoded message in lower case, with single spaces and no escapes."""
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
