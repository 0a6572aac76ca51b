"""Values that their field's name gives away: in JSON at any depth, YAML, XML, code, URLs and forms."""

import re
from collections.abc import Iterable, Mapping

from detectors.names import begins_a_name
from detectors.page import SPACE, Memo, Page, Rule
from detectors.rules.roles import (
    KEY_ENDINGS,
    NAME_ENDINGS,
    PEOPLE,
    PERSONAL,
    VERSION,
    Role,
    words_of,
)
from detectors.rules.secrets import MAX_SECRET_BYTES
from detectors.structure import delimiters
from detectors.view import unescape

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
_may_begin_a_name: Memo[bytes, bool] = Memo(lambda word: begins_a_name(word.decode(errors="ignore")))
_CODE = re.compile(
    r"[A-Za-z_][A-Za-z_]*[)\]}:.]*\Z|[A-Za-z_][\w.]*[(\[]|[A-Za-z_]\w*(?:"
    r"(?:\.|::|->)[A-Za-z_]\w*)+\W*\Z|[-=:(\[{|*!@?]"
    r"|[a-z]+(?:_[a-z0-9]+)+\W*\Z|(?:password|passwd|pwd|pass|key|token|secret)\d\W*\Z"
    r"|[a-z]\w*[a-z](?:Key|Token|Secret|Password)\W*\Z"
)


def _among_personal_fields(page: Page, start: int, end: int) -> bool:
    outer, _, before = page.before(start, _RECORD_REACH).rpartition(b"{")
    after = page.text[end : end + _RECORD_REACH].partition(b"}")[0]
    return bool(PERSONAL.search(after) or PERSONAL.search(before) or PEOPLE.search(outer[-32:]))


def _is_plain(page: Page, start: int, end: int) -> bool:
    place = page.structure.place(start)
    return place.in_string and place.end >= end


def _report(page: Page, role: Role, start: int, end: int) -> None:
    value = unescape(page.text[start:end])
    if not role.accepts(value):
        return
    if role.needs_company and not _among_personal_fields(page, start, end):
        return
    # A value that holds JSON is a record, whose own fields speak for themselves.
    if value.lstrip()[:1] not in '[{"' or _is_plain(page, start, end):
        page.add(role.cls, role.rule, start, end)


def _quoted(page: Page, role: Role, opening: re.Match[bytes], key_quote: bytes | None) -> int | None:
    """Where the value's closing quote ends."""
    text, start, quote = page.text, opening.end(), opening[2]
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
    _report(page, role, start, end)
    return end + len(quote)


def _unquoted(page: Page, role: Role, start: int, key: bytes, *, in_json: bool) -> int | None:
    text = page.text
    if in_json:
        number = _NUMBER.match(text, start)
        if number and role.accepts(number[0].decode()):
            page.add_number(role.cls, role.rule, *number.span())
        return number.end() if number else None
    if role.cls in ("person", "location"):
        if not (found := _UNQUOTED_TEXT.match(text, start)) or text[start : start + 1].islower():
            return None
        value = found[0] if role.cls == "location" else found[0].partition(b",")[0]
        _report(page, role, start, start + len(value.rstrip(b" .,")))
    elif found := _UNQUOTED_SECRET.match(text, start):
        in_environment = key.isupper() and text[start - 1] == 0x3D and found[0].isalpha()
        if role.cls != "secret" or in_environment or not _CODE.match(found[0][:200].decode(errors="replace")):
            _report(page, role, start, start + (len(found[0].rstrip(b".)}")) or 1))
    return found.end() if found else None


def rules(roles: Mapping[bytes, Role | None], custom_fields: Iterable[str]) -> list[Rule]:
    def confirm(page: Page, end: int) -> int | None:
        text = page.text
        left = page.backwards(end - 1, 128)
        if not (named := _KEY.match(left)):
            return None
        key_quote, key = named[1], (named[2] or named[3])[::-1]
        role = roles[key]
        if not key_quote:
            if word := _PREVIOUS_WORD.match(left, named.end()):
                role = roles[word[0][::-1] + key] or (role if role and role.cls != "person" else None)
            elif text[end - 1] == 0x3E and left[named.end() : named.end() + 1] not in b"<:":
                return None
        # A name that code assigns or a query compares is the caller's own.
        if role is None or role is VERSION or (role.cls == "person" and text[end - 2 : end] == b" ="):
            return None
        opening = _OPENING.match(text, end)
        listed = opening and opening[1] and key_quote
        reached = None
        while opening and (listed or not opening[1]):
            if opening[2]:
                after = _quoted(page, role, opening, key_quote)
            elif b"\\" in opening[0] and not key_quote and role.cls != "location":
                after = None  # the next line is something else
            else:
                after = _unquoted(page, role, opening.end(), key, in_json=bool(key_quote))
            reached = after or reached
            opening = _NEXT_ITEM.match(text, after) if listed and after else None
        return reached

    def confirm_name(page: Page, end: int) -> int | None:
        # Most fields called `name` name things, which the value's first word shows at little cost.
        separator = page.text.rfind(b":", 0, end) + 1
        words = _FIRST_WORDS.match(page.text, separator)
        if (
            words
            and _may_begin_a_name[(words[2] or words[1])[:32]]
            and separator > page.resume.get(confirm, 0)
        ):
            return confirm(page, separator)
        return None

    endings = b"|".join([KEY_ENDINGS, *map(key_pattern, custom_fields)])
    return [
        Rule(rb"""(?i)(?:%b)(?:\\*["']|\*\*)? *[:=]|(?:%b)>""" % (endings, endings), confirm),
        Rule(rb"""(?i:%b)(?:\\*["'])? ?:\** ?(?:\\*["'])?%b""" % (NAME_ENDINGS, _TWO_WORDS), confirm_name),
    ]


def key_pattern(field: str) -> bytes:
    """For Hyperscan: the name, however its words are joined."""
    words = words_of(field).split("_")
    return b"[ _.-]?".join(b"".join(b"\\x%02x" % byte for byte in word.encode()) for word in words)
