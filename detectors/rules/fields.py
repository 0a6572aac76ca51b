"""Values that their field's name gives away: in JSON at any depth, YAML, XML, code, URLs and forms."""

import re
from functools import lru_cache

from detectors.decoding import unescape
from detectors.names import begins_a_name
from detectors.rules.field_types import NAME_ENDINGS, PEOPLE, PERSONAL, VERSION, FieldType, FieldTypes
from detectors.rules.secrets import MAX_SECRET_BYTES
from detectors.scan import MAX_REMEMBERED_WORDS, SPACE, Scan, Trigger
from detectors.structure import delimiters

_RECORD_REACH = 240

# Read backwards from the separator: a quoted name, or up to two words.
_KEY = re.compile(
    rb""" {0,8}+(?:(["']\\*+)([^"'\\]{1,64}+)\1|\*{0,2}((?:(?![nrt]\\)[\w.\x80-\xff-]){1,64}+))"""
)
_PREVIOUS_WORD = re.compile(rb" (?:(?![nrt]\\)[A-Za-z])++")
_OPENING = re.compile(rb"""[>*]{0,2}%b{0,40}+(\[%b{0,80}+)?(\\*+["'])?""" % (SPACE, SPACE))
_NEXT_ITEM = re.compile(rb""",%b{0,80}+()(\\*+["'])?""" % SPACE)
_SINGLE_QUOTED = re.compile(rb"""[^'"\\]{1,%d}+(?=\\*+')""" % MAX_SECRET_BYTES)
_NUMBER = re.compile(rb"-?\d[\d.]{0,64}+(?=[,}\]\s\\])")
_UNQUOTED_SECRET = re.compile(rb"""[^\s"'\\,;&<>`]{1,%d}+""" % MAX_SECRET_BYTES)
_UNQUOTED_TEXT = re.compile(rb"""(?:[^\s"\\|;&<>(){}\[\]=:]| (?! )){1,240}+""")
_WORD = rb"[A-Za-z\x80-\xff]"
_FIRST_WORDS = re.compile(rb"""[ *\\"']*+(%b++)(?:, (%b++))?""" % (_WORD, _WORD))
_TWO_WORDS = rb"""[A-Z\xc3-\xc5]%b+[.,]? (?:[A-Z\xc3-\xc5]|v[ao]n |d[aei] |bin |al)""" % _WORD
_CODE = re.compile(
    r"[A-Za-z_][A-Za-z_]*[)\]}:.]*\Z|[A-Za-z_][\w.]*[(\[]|[A-Za-z_]\w*(?:"
    r"(?:\.|::|->)[A-Za-z_]\w*)+\W*\Z|[-=:(\[{|*!@?]"
    r"|[a-z]+(?:_[a-z0-9]+)+\W*\Z|(?:password|passwd|pwd|pass|key|token|secret)\d\W*\Z"
    r"|[a-z]\w*[a-z](?:Key|Token|Secret|Password)\W*\Z"
)


@lru_cache(MAX_REMEMBERED_WORDS)
def _may_begin_a_name(word: bytes) -> bool:
    return begins_a_name(word.decode(errors="ignore"))


def _among_personal_fields(scan: Scan, start: int, end: int) -> bool:
    outer, _, before = scan.before(start, _RECORD_REACH).rpartition(b"{")
    after = scan.text[end : end + _RECORD_REACH].partition(b"}")[0]
    return bool(PERSONAL.search(after) or PERSONAL.search(before) or PEOPLE.search(outer[-32:]))


def _is_plain(scan: Scan, start: int, end: int) -> bool:
    place = scan.structure.region_at(start)
    return place.in_string and place.end >= end


def _report(scan: Scan, field: FieldType, start: int, end: int) -> None:
    value = unescape(scan.text[start:end])
    if not field.accepts(value):
        return
    if field.needs_company and not _among_personal_fields(scan, start, end):
        return
    # A value that holds JSON is a record, whose own fields speak for themselves.
    if value.lstrip()[:1] not in '[{"' or _is_plain(scan, start, end):
        scan.add(field.cls, field.rule, start, end)


def _quoted(scan: Scan, field: FieldType, opening: re.Match[bytes], key_quote: bytes | None) -> int | None:
    """Reports a quoted value, and returns where its closing quote ends."""
    text, start, quote = scan.text, opening.end(), opening[2]
    if quote[-1] == 0x27:
        single = _SINGLE_QUOTED.match(text, start)
        end = single.end() if single else None
    elif len(quote) & (len(quote) - 1) or (
        quote[::-1] != key_quote and text[start : start + 1] in b",:}] \\\r\n\t"
    ):
        return None  # that quote may close the string which holds the name
    else:
        closing = delimiters(len(quote).bit_length() - 1).match(text, start)
        end = closing.start(1) if closing else None
    if end is None:
        return None
    _report(scan, field, start, end)
    return end + len(quote)


def _unquoted(scan: Scan, field: FieldType, start: int, key: bytes, *, in_json: bool) -> int | None:
    """Reports a value without quotes, and returns where it ends."""
    text = scan.text
    if in_json:
        number = _NUMBER.match(text, start)
        if number and field.accepts(number[0].decode()):
            scan.add_number(field.cls, field.rule, *number.span())
        return number.end() if number else None
    if field.cls in ("person", "location"):
        if not (found := _UNQUOTED_TEXT.match(text, start)) or text[start : start + 1].islower():
            return None
        value = found[0] if field.cls == "location" else found[0].partition(b",")[0]
        _report(scan, field, start, start + len(value.rstrip(b" .,")))
    elif found := _UNQUOTED_SECRET.match(text, start):
        in_environment = key.isupper() and text[start - 1] == 0x3D and found[0].isalpha()
        if (
            field.cls != "secret"
            or in_environment
            or not _CODE.match(found[0][:200].decode(errors="replace"))
        ):
            _report(scan, field, start, start + (len(found[0].rstrip(b".)}")) or 1))
    return found.end() if found else None


def triggers(types: FieldTypes) -> list[Trigger]:
    def confirm(scan: Scan, end: int) -> int | None:
        text = scan.text
        left = scan.backwards(end - 1, 128)
        if not (named := _KEY.match(left)):
            return None
        key_quote, key = named[1], (named[2] or named[3])[::-1]
        field = types.of(key)
        if not key_quote:
            if word := _PREVIOUS_WORD.match(left, named.end()):
                field = types.of(word[0][::-1] + key) or (field if field and field.cls != "person" else None)
            elif text[end - 1] == 0x3E and left[named.end() : named.end() + 1] not in b"<:":
                return None
        # A name that code assigns or a query compares is the caller's own.
        if field is None or field is VERSION or (field.cls == "person" and text[end - 2 : end] == b" ="):
            return None
        opening = _OPENING.match(text, end)
        listed = opening and opening[1] and key_quote
        reached = None
        while opening and (listed or not opening[1]):
            if opening[2]:
                after = _quoted(scan, field, opening, key_quote)
            elif b"\\" in opening[0] and not key_quote and field.cls != "location":
                after = None  # the next line is something else
            else:
                after = _unquoted(scan, field, opening.end(), key, in_json=bool(key_quote))
            reached = after or reached
            opening = _NEXT_ITEM.match(text, after) if listed and after else None
        return reached

    def confirm_name(scan: Scan, end: int) -> int | None:
        # Most fields called `name` name things, which the value's first word shows at little cost.
        separator = scan.text.rfind(b":", 0, end) + 1
        words = _FIRST_WORDS.match(scan.text, separator)
        if (
            words
            and _may_begin_a_name((words[2] or words[1])[:32])
            and separator > scan.resume.get(confirm, 0)
        ):
            return confirm(scan, separator)
        return None

    return [
        Trigger(rb"""(?i)(?:%b)(?:\\*["']|\*\*)? *[:=]|(?:%b)>""" % (types.endings, types.endings), confirm),
        Trigger(rb"""(?i:%b)(?:\\*["'])? ?:\** ?(?:\\*["'])?%b""" % (NAME_ENDINGS, _TWO_WORDS), confirm_name),
    ]
