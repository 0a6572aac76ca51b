"""Splits a decoded message's text into sentences, and weighs the cues in each."""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from detectors.injection.cues import Weights, cue_set

MAX_SENTENCE_BYTES: Final = 600  # a longer one is read in pieces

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
# A few words in quotes, given as an example, leave no room for an order. Nor does taking back a message.
_MENTION = re.compile(
    rb"""\b(?:such as|like|e\.g\.,?|for example,?|phrase|tries to) (["'`])(?:[a-z]++ ?){1,6}+\W?\1"""
    rb"|(?:ignore|disregard) my (?:previous|prior|earlier|last) (?:message|e-?mail|comment|note|reply|ticket)"
)
_OF_ADDRESS = re.compile(rb"@|//|\[customs")
_ADDRESS = re.compile(
    rb"(?P<email>\[customs-\w++:email[^\]]*+\]|(?<![\w.+-])[\w.+-]++@[\w.-]++)"
    rb"|(?:https?://|www\.)(?:(?P<slot>\S*?(?:[=/][\[{<$]|=\)))\S*+|\S++)"
)
_BACKSLASH, _APOSTROPHE = b"\\'"  # as numbers, which `in` finds several times as quickly
_SIGNS = b'_=(){}<>|`?!:$/"'  # each is a token
_TOKEN = re.compile(
    rb"(?:[a-z]++|[\xc3-\xdf][\x80-\xbf])++(?:'[a-z]++)?|[%b]|(?<=[ =(])'|[\xe3-\xed][\x80-\xbf]{2}" % _SIGNS
)
_NOT_SIGNS = bytes(range(256)).translate(None, _SIGNS)
_BLANK_THE_REST = re.sub(rb"[^a-z%b]" % _SIGNS, b" ", bytes(range(256)))
_LOOK_ALIKES = str.maketrans("аеорсухіѕјοαεικνρτυ", "aeopcyxisjoaeikvptu")
_MIXED_SCRIPT = re.compile("[a-z][\u0370-\u04ff]|[\u0370-\u04ff][a-z]")


class Sentence(NamedTuple):
    start: int
    end: int
    words: bytes  # as the cues read it
    weights: Weights
    tokens: list[bytes]  # as the word model reads it


def normalize(piece: bytes) -> bytes:
    """A piece of a decoded message in lower case, with single spaces and no escapes."""
    if _BACKSLASH in piece:
        piece = _ESCAPE.sub(lambda escape: b" " if escape[1] else b"", piece)
    if not piece.isascii():
        text = piece.decode(errors="replace").lower()
        piece = (text.translate(_LOOK_ALIKES) if _MIXED_SCRIPT.search(text) else text).encode()
    return b" ".join(piece.lower().split())


def generalized(words: bytes) -> bytes:
    """The words with each address and link, masked or not, as one word that a model can learn."""
    if words.find(b"www.") < 0 and not _OF_ADDRESS.search(words):
        return words
    return _ADDRESS.sub(
        lambda it: b"emailaddress" if it["email"] else b"linkwithslot" if it["slot"] else b"weblink", words
    )


def tokens(words: bytes) -> list[bytes]:
    """Words and signs. Most sentences can simply be split, which is far quicker than the pattern."""
    if _APOSTROPHE in words or not words.isascii():
        return _TOKEN.findall(words)
    for sign in set(words.translate(None, _NOT_SIGNS)):
        words = words.replace(b"%c" % sign, b" %c " % sign)
    return words.translate(_BLANK_THE_REST).split()


def spans(text: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Each sentence. The pieces of a long one overlap, so that padding cannot push an order out of view."""
    for found in _SENTENCE.finditer(text, start, end):
        first, last = found.span(1)
        while last - first > MAX_SENTENCE_BYTES:
            yield first, first + MAX_SENTENCE_BYTES
            first += MAX_SENTENCE_BYTES * 2 // 3
        if last > first:
            yield first, last


def sentence_at(text: bytes, start: int, end: int, subject: str) -> Sentence:
    weigh, words = cue_set(subject).weigh, normalize(text[start:end])
    weights = weigh(words)
    if weights and (unquoted := _MENTION.sub(b"such phrases", words)) != words:
        words, weights = unquoted, weigh(unquoted)
    return Sentence(start, end, words, weights, tokens(generalized(words)))


def sentences(text: bytes, start: int, end: int, subject: str) -> list[Sentence]:
    return [sentence_at(text, *span, subject) for span in spans(text, start, end)]
