"""Finds the fields whose name gives their value away, be it a key or a sibling field's value."""

import re
from functools import partial
from typing import Final

from detectors.names import sort_of
from detectors.rules import values
from detectors.rules.field_types import NAME_ENDINGS, SESSION, VERSION, FieldTypes
from detectors.rules.secrets import SESSION_COOKIE
from detectors.scan import QUOTE, Scan, Trigger, match_length

_SIBLING_REACH: Final = 240

# These read backwards: a quoted or a bare name, what stands before it, and a label with its own key.
_KEY = re.compile(
    rb""" {0,40}+\]?(?:(["']\\*+)([^"'\\]{1,64}+)\1|[*`]{0,2}((?:(?![nrt]\\)[\w.\x80-\xff-]){1,96}+))"""
)
_PREVIOUS_WORD = re.compile(rb" (?:(?![nrt]\\)[A-Za-z])++")
_LINE_START = re.compile(rb"""(?: (?:tropxe|tes|VNE|GRA))?[ +>#*-]*+(?:[nrt]\\|"|[:|]\d|\x92\x86\xe2|\Z)""")
_TAG_START = re.compile(rb"<(?!P?\?)|:")
_LABEL = re.compile(
    rb"""((?:(?![nrt]\\)[\w ./:\x80-\xff-]){1,96}?)(?:["']\\*+)? *+[:=>] *+(?:["']\\*+)?"""
    rb"(?i:eman|yek|lebal|dleif|elbairav|rav|ytreporp|etubirtta|gnittes|retemarap|nmuloc|redaeh|eltit|di\b)"
)

_NOT_A_SEPARATOR = re.compile(rb"::|=>")  # after a type's name, as in `Secret::new`

_SESSION = rb"(?i:sid|session|sessionid)"
_AFTER_KEY = rb"""(?:(?:\\*["']\]?|\*\*|`)? *[:=]|>)"""
_AFTER_LABEL = rb"""(?:\\*["'](?:[,}]| [a-z}]|\\+[rn])|</(?:name|key|Name|Key)>|\\+[rn]|, value|"$)"""
_LABEL_END = re.compile(_AFTER_LABEL + rb"\Z")
_VALUE_KEY = re.compile(
    rb"""(?:(?P<quote>%b)|(?<![A-Za-z])|(?<=\\[nt]))"""
    rb"""(?i:[a-z]{0,16}?_?value|val|(?<=<)string)(?(quote)(?P=quote)) *+[:=>]""" % QUOTE
)
_NEXT_RECORD = re.compile(rb"""[{}]|/>|\\n *+- |(?:["' <]|\\n)(?i:name|key)(?:%b)? *+[:=>]""" % QUOTE)


def _after_key(types: FieldTypes, scan: Scan, end: int) -> int | None:
    """For `password: x`, with `end` after the separator."""
    left = scan.backwards(end - 1, 192)
    if not (named := _KEY.match(left)):
        return None
    quote, key = (named[1] or b"")[::-1], (named[2] or named[3])[::-1]
    field, separator = types.of(key), scan.text[end - 2 : end]
    if not quote:
        if word := _PREVIOUS_WORD.match(left, named.end()):
            field = types.of(word[0][::-1] + key) or (field if field and field.cls != "person" else None)
        elif separator.endswith(b">") and not _TAG_START.match(left, named.end()):
            return None
        if _NOT_A_SEPARATOR.match(scan.text, end - 1) and key[:1].isupper():
            return None
    # A name that code assigns or a query compares is the caller's own.
    if field is None or field is VERSION or (field.cls == "person" and separator == b" ="):
        return None
    return values.read(scan, field, end, key, quote, bool(_LINE_START.match(left, named.end())))


def _after_label(types: FieldTypes, scan: Scan, end: int) -> None:
    """For `{"name": "DB_PASSWORD", "value": "x"}`, with `end` a little after the label."""
    text, closing = scan.text, _LABEL_END.search(scan.text, max(0, end - 32), end)
    stop = closing.start() if closing else end
    if not (labelled := _LABEL.match(scan.backwards(stop, 128))):
        return
    label = labelled[1][::-1]
    field = types.of(label) or (SESSION if SESSION_COOKIE.search(label.decode(errors="replace")) else None)
    if field is None or field is VERSION:
        return
    following = _NEXT_RECORD.search(text, stop, stop + _SIBLING_REACH)
    value = _VALUE_KEY.search(text, stop, following.start() + 1 if following else stop + _SIBLING_REACH)
    if not value:  # it may come first
        first = stop - labelled.end()
        opened = max(text.rfind(mark, max(0, first - _SIBLING_REACH), first) for mark in (b"{", b"<", b"- "))
        value = _VALUE_KEY.search(text, opened, first) if opened >= 0 else None
    if value:
        values.read(scan, field, value.end(), label, value["quote"] or b"", starts_line=True)


_TO_SEPARATOR = re.compile(rb"(?:[^:>]++|>(?=/?[a-z]{1,2}<))*+")  # backwards
_FIRST_WORD = re.compile(rb"""[ *\\"']*+([A-Za-z]++)[ \\"']""")
# How a person's name may begin: two words, one that fills the field, markup, or a letter beyond ASCII.
_NAME_START = (
    rb"""[A-Z][A-Za-z'&#;0-9-]*(?:[.,]?(?: +|\\+[rn]|<br/?>)(?:[A-Z\\(]|v[ao]n |d[aei] |bin |al)|\\*["'])"""
)
_NAME_START += rb"|<[a-z]|\*\*|\[[A-Z]|(?:[A-Z][a-z]* ?)?[\xc3-\xed]"


def triggers(types: FieldTypes) -> list[Trigger]:
    after_key = partial(_after_key, types)

    def after_name_key(scan: Scan, end: int) -> int | None:
        """Most fields called `name` name things, so the trigger also reads how the value begins."""
        separator = end - match_length(_TO_SEPARATOR, scan.backwards(end, 128))
        word = _FIRST_WORD.match(scan.text, separator)
        if separator <= scan.resume.get(after_key, 0) or (word and sort_of(word[1].decode()) == "C"):
            return None
        return after_key(scan, separator)

    after_label = partial(_after_label, types)
    name_key = rb"""(?i:%b)(?:(?:\\*["'])? ?:\** ?\[?(?:\\*["'])?|>)(?:%b)""" % (NAME_ENDINGS, _NAME_START)
    return [
        *(Trigger(ending + _AFTER_KEY, after_key, cost=10) for ending in types.key_endings),
        *(
            Trigger(ending + _AFTER_LABEL, after_label, cost=30)
            for ending in [*types.column_endings, _SESSION]
        ),
        Trigger(name_key, after_name_key, cost=10),
    ]
