"""Reads the value after a field's name, in JSON, YAML, XML, code or a URL, and reports it if it fits."""

import re
from typing import Final

from detectors import credentials
from detectors.decoding import unescape
from detectors.rules.field_types import PEOPLE, PERSONAL, FieldType
from detectors.scan import SPACE, Scan
from detectors.structure import delimiters

_RECORD_REACH: Final = 240
_CODE_REACH: Final = 160

_OPENING = re.compile(
    rb"""(?:(?<=:)=|(?<=:) ?&?[\w.<>\[\]' ]{1,24}? = (?=\\*+["'])"""  # :=, or a declared type
    rb"""|(?:>|\*\*)(?=[ "'\\])|)(?P<block> [|>][+-]?(?=\\)|<!\[CDATA\[)?"""  # =>, emphasis, a block of text
    rb"""%b{0,40}+(?P<list>\[%b{0,80}+)?(?:[bru@]?(?P<quote>\\*+["']))?""" % (SPACE, SPACE)
)
_NEXT_ITEM = re.compile(rb""",%b{0,80}+(?P<block>)(?P<list>)(?P<quote>\\*+["'])?""" % SPACE)
_SINGLE_QUOTED = re.compile(rb"""(?:[^'"\\]++|'(?=[\w'])'?|\\++(?![nrt"'\\])|\\++"(?=\w))++(?=\\*+')""")
_CLOSED_A_STRING = re.compile(rb'[,:;)}\]](?:[\s\\"\[\]{},;)]|\Z)|[\s\\]|\Z')  # after a quote
_NUMBER = re.compile(rb"-?\d[\d.]{0,64}+(?=[,}\]\s\\])")
_TEXT = re.compile(rb"""(?:[^\s"\\|;&<>(){}\[\]=:]| (?! )){1,240}+""")
_RUN = re.compile(rb"""(?:[^\s"'\\]++|(?<![(\[])(?:'|\\++")(?=\w)|\\++(?![nrt"'\\\s]))++""")
_MORE_WORDS = re.compile(rb"(?: [A-Za-z0-9]++){2,24}+")
_ENDS_LINE = re.compile(rb""" *+(?:\\++[rn]|\\*+"(?:[,}\]]|\Z)|(?<= )[#;]|\Z)""")
_NEXT_SETTING = re.compile(rb"[;&,][A-Za-z_][\w.\[\]-]*+=|;[A-Z][a-z]{3,}\Z|</|<br|`|\)?]\(|]]>")
_ENVIRONMENT_NAME = re.compile(rb"-?[A-Z0-9_]+|(?!self\.|this\.|cls\.).*\.[a-z0-9_.-]+|--.*")

_NEAR_CODE = re.compile(rb"""\w\([\w)\\'&*]|[;{(,]\\++[rn]|\) ?[:{]|(?:\\"){3}|self\.|\breturn """)
_COULD_BE_CODE = re.compile(r"[\w.:<>()\[\]{}&*!?,;'=+|/@ -]+")
_EXPRESSION = re.compile(r"\W|.*::|[\w.>?-]++!?[(\[<]")
_CALL = re.compile(r"[\w.:<>&*\[\]-]{3,}?!?[(\[{]")
_ACCESS = re.compile(r"[&*(:<]*+[A-Za-z_][a-z_\d]*+\)?(?:[(\[]|(?:\.|->|::)[A-Za-z_])")
_WORD_AND_DIGITS = re.compile(
    r"(?!(?:0x|[uif]|[Uu]?[Ii]nt|[Ff]loat|[Bb]yte)\d)[A-Za-z]?[a-z]*+\d[a-z\d]*+\W*"
)


def report(scan: Scan, field: FieldType, start: int, end: int) -> None:
    """Reports the span, which lies inside one string, if it is a value of this type."""
    value = unescape(scan.text[start:end])
    if not field.accepts(value) and not (
        field.accepts_among_personal(value) and _among_personal_fields(scan, start, end)
    ):
        return
    if value.lstrip()[:1] in '[{"':
        region = scan.structure.region_at(start)
        if not region.in_string or region.end < end:
            return  # the value holds JSON, so it is a record whose own fields speak for themselves
    scan.add(field.cls, field.rule, start, end)
    if field.cls == "person":
        scan.claimed = end


def _among_personal_fields(scan: Scan, start: int, end: int) -> bool:
    outer, _, before = scan.before(start, _RECORD_REACH).lower().rpartition(b"{")
    after = scan.text[end : end + _RECORD_REACH].partition(b"}")[0].lower()
    return bool(PERSONAL.search(after) or PERSONAL.search(before) or PEOPLE.search(outer[-32:]))


def read(
    scan: Scan, field: FieldType, position: int, name: bytes, name_quote: bytes, starts_line: bool
) -> int | None:
    """Reports the value or the list of values that follows a separator, and returns where it ends.

    `name_quote` is the quote around the field's name, if any, and `starts_line` says that the name is the
    first thing on its line.
    """
    opening = _OPENING.match(scan.text, position)
    listed = opening and opening["list"] and name_quote
    reached = None
    while opening:
        start, after = opening.end(), None
        if opening["quote"] and (listed or not opening["list"]):
            after = _quoted(scan, field, start, opening["quote"], name_quote)
        elif name_quote and (number := _NUMBER.match(scan.text, start)):
            if field.accepts(number[0].decode()):
                scan.add_number(field.cls, field.rule, *number.span())
            after = number.end()
        elif name_quote or (
            b"\\" in opening[0].replace(b"\\t", b"") and not opening["block"] and field.cls != "location"
        ):
            break  # a literal such as null, or the next line, which is something else
        elif field.cls == "secret":
            after = _unquoted_secret(scan, field, start - len(opening["list"] or b""), name, starts_line)
        elif not opening["list"]:
            after = _unquoted_text(scan, field, start)
        reached = after or reached
        opening = _NEXT_ITEM.match(scan.text, after) if listed and after else None
        scan.spend(10)
    return reached


def _quoted(scan: Scan, field: FieldType, start: int, quote: bytes, name_quote: bytes) -> int | None:
    text = scan.text
    if quote.endswith(b"'"):
        found = _SINGLE_QUOTED.match(text, start, start + credentials.MAX_SECRET_BYTES)
        end = found.end() if found else None
    elif len(quote) & (len(quote) - 1) or (quote != name_quote and _CLOSED_A_STRING.match(text, start)):
        return None
    else:
        closing = delimiters(len(quote).bit_length() - 1).match(text, start)
        end = closing.start(1) if closing else None
    if end is None or (not name_quote and field.cls == "secret" and b"\\n" in text[start:end]):
        return None  # that quote closed a string in a program
    report(scan, field, start, end)
    return end + len(quote)


def _unquoted_text(scan: Scan, field: FieldType, start: int) -> int | None:
    if field.cls not in ("person", "location", "date_of_birth"):
        found = _RUN.match(scan.text, start, start + 256)
        value = re.split(rb"[,;&<>`]", found[0])[0].rstrip(b".)}") if found else b""
    elif (found := _TEXT.match(scan.text, start)) and not found[0][:1].islower():
        value = (found[0].partition(b",")[0] if field.cls == "person" else found[0]).rstrip(b" .,")
    else:
        return None
    report(scan, field, start, start + len(value))
    return start + len(value)


def _unquoted_secret(scan: Scan, field: FieldType, start: int, name: bytes, starts_line: bool) -> int | None:
    """Reports a value up to the end of its line, or else up to the next setting or the end of a phrase."""
    text = scan.text
    if not (run := _RUN.match(text, start, start + credentials.MAX_SECRET_BYTES)):
        return None
    scan.spend(15)
    end, tight = run.end(), text[start - 1] in b"=>"
    in_environment = tight and bool(_ENVIRONMENT_NAME.fullmatch(name))
    if starts_line and run[0].isalpha() and _ENDS_LINE.match(text, end + scan.length_of(_MORE_WORDS, end)):
        end += scan.length_of(_MORE_WORDS, end)
    own_line = starts_line and bool(_ENDS_LINE.match(text, end))
    if not (own_line and (in_environment or text[start - 1] == ord(" "))):
        following = _NEXT_SETTING.search(text, start, end)
        end = following.start() if following else end
    near_code = (
        len(_NEAR_CODE.findall(scan.before(start, _CODE_REACH) + b" " + text[end : end + _CODE_REACH])) > 1
    )
    if not own_line or (not in_environment and (tight or near_code)):
        end = start + len(text[start:end].rstrip(b",;" if own_line else b".,;&)}]"))
    value = unescape(text[start:end])
    if _reads_as_names(value, near_code):
        alone = (own_line or tight) and not near_code and not credentials.mentions_a_credential(value)
        expression = _EXPRESSION.match(value) and not (in_environment and own_line and not near_code)
        if expression or not (in_environment or alone):
            return end
    if end > start:
        report(scan, field, start, end)
    return end


def _reads_as_names(value: str, near_code: bool) -> bool:
    """Whether a program could hold this as variables, types and calls. `hunter2` and `r7Kq2vX9z` are not."""
    if call := _CALL.match(value):
        value = call[0] if near_code or value.rstrip(",;")[-1] in "([{)]" else value
    if not _COULD_BE_CODE.fullmatch(value) or _WORD_AND_DIGITS.fullmatch(value):
        return False
    short_names = len(value) < 8 or (near_code and _ACCESS.match(value) is not None)
    return credentials.is_wordy(value) or short_names
