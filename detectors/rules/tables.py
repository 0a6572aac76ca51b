"""Cells that their column's header gives away.

A table is rows in brackets (JSON, Python, SQL), lines with a separator (CSV, TSV, Markdown, a database
shell's output), or HTML.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Final

from detectors.decoding import unescape
from detectors.rules.field_types import NAME, PERSONAL, VERSION, FieldType, FieldTypes
from detectors.scan import SPACE, Scan, Trigger, match_length

MAX_HEADER_BYTES: Final = 2048
MAX_ODD_LINES: Final = 2  # in a row, such as blank ones or rules

Row = list[tuple[int, int]]  # each cell's start and end

_GAP = SPACE + b"*+"
_BRACKETED_CELL = re.compile(
    rb"""%b(?:(?P<quote>\\*+["'`])(?P<text>(?:[^"'`\\]++|''|(?!(?P=quote))(?:\\++"?|['`]))*+)(?P=quote)"""
    rb"""|(?P<bare>[\w.+-]++(?:\([^()"]*+\))?))%b(?P<after>[,\])])""" % (_GAP, _GAP)
)
# The rows follow at once, or after VALUES, or under a key, perhaps after the columns' types.
_TO_NEXT_ROW = re.compile(rb"%b,?%b[\[(]" % (_GAP, _GAP))
_TO_FIRST_ROW = re.compile(
    rb"""%b(?:,|(?i:values))%b[\[(]|[^{}]{0,%d}?["'](?:rows|data|values|records|results)\\*+["']:%b\[%b[\[(]"""
    % (_GAP, _GAP, MAX_HEADER_BYTES, _GAP, _GAP)
)

_HTML_CELL = re.compile(rb"(?i)%b<t[dh][^<>]*+>%b((?:[^<]++|<(?!/?t[dhr]\b))*+)</t[dh]>" % (_GAP, _GAP))
_TO_HTML_ROW = re.compile(rb"(?i)(?:%b</?t(?:head|body|r\b)[^<>]*+>)++" % _GAP)

# Backwards, to the start of the line or the string.
_LINE_SO_FAR = re.compile(rb'(?:(?![nr]\\)[^"\\]|\\++|"\\++(?! ?[:\[]))*+')
_QUOTED_CELL = rb'\\++"((?:[^"\\]++|\\++[nrt]|\\++"\\++"){0,40}+)\\++"'  # it may hold line breaks
# A quote belongs to the line unless it looks like the end of the JSON string that holds the table.
_LINE = re.compile(
    rb'(?P<line>(?:(?<![^,;tnr])%b(?=[,;]|\\++[nrt]|")|[^"\\]++|\\++t|\\(?:\\\\)*+"(?!%b[}\]]|,%b\\++"\w++\\++":))*+)'
    rb"(?P<break>\\++(?:r\\++n|[rn]))?" % (_QUOTED_CELL, _GAP, _GAP)
)
_SEPARATORS: Final = {
    b"|": rb"\|",
    "│".encode(): "│".encode(),
    b"\\t": rb"\\++t",
    b",": b",",
    b";": b";",
    b"  ": b"  ",
}
_CELLS = {
    separator: re.compile(rb" *+(?:%b|((?:(?!%b).)*+))(?: *?(?:%b|\Z))" % (_QUOTED_CELL, pattern, pattern))
    for separator, pattern in _SEPARATORS.items()
}
_COLUMN_NAME = re.compile(rb"""(?:[\w.#/()*"'\\\x80-\xff-]{1,64}+ ?){0,5}""")
_FIELDS_VALUE = re.compile(rb',"\\*+[^"]*+"\\*+ ?:"')  # backwards: a whole value, which is no header
_PLAIN_NAME = re.compile(rb"[\w -]*")
_WORD = re.compile(r"\W*[A-Za-z_.]*\W*")


def _bracketed_rows(text: bytes, position: int) -> Iterator[Row]:
    """From just inside the header's opening bracket."""
    row: Row = []
    to_row = _TO_FIRST_ROW
    while cell := _BRACKETED_CELL.match(text, position):
        row.append(cell.span("text" if cell["quote"] else "bare"))
        position = cell.end()
        if cell["after"] != b",":
            yield row
            if not (gap := to_row.match(text, position)):
                return
            row, position, to_row = [], gap.end(), _TO_NEXT_ROW


def _html_rows(text: bytes, position: int) -> Iterator[Row]:
    while gap := _TO_HTML_ROW.match(text, position):
        row, position = [], gap.end()
        while cell := _HTML_CELL.match(text, position):
            row.append(cell.span(1))
            position = cell.end()
        yield row


def _split(text: bytes, start: int, end: int, separator: bytes) -> Row:
    cells = (found for found in _CELLS[separator].finditer(text, start, end) if found[0])
    return [
        found.span(1) if found[2] is None else (found.start(2), found.start(2) + len(found[2].rstrip()))
        for found in cells
    ]


def _line_rows(text: bytes, position: int) -> Iterator[Row]:
    line = _LINE.match(text, position, position + 2 * MAX_HEADER_BYTES)
    if not line or not line["break"]:
        return
    separator = next((each for each in (b"|", "│".encode()) if each in line["line"]), None)
    separator = separator or max((b"\\t", b",", b";"), key=line["line"].count)
    separator = separator if separator in line["line"] else b"  "
    yield (header := _split(text, *line.span("line"), separator))
    odd = 0
    while odd <= MAX_ODD_LINES and line["break"] and (line := _LINE.match(text, line.end())):
        row = _split(text, *line.span("line"), separator)
        if separator == b"  " and len(row) == len(header) + 1:
            del row[0]  # a data frame's index has no header
        odd = 0 if min(len(header), max(2, len(header) - 1)) <= len(row) <= len(header) else odd + 1
        if not odd:
            yield row


def _is_header(text: bytes, row: Row) -> bool:
    return bool(row) and all(_COLUMN_NAME.fullmatch(text, *cell) for cell in row)


def _table_at(scan: Scan, end: int) -> tuple[Row, Iterator[Row]]:
    """The header that holds this offset, if there is one, and the rows below it."""
    text, earliest = scan.text, max(0, end - MAX_HEADER_BYTES)
    if text.endswith(b"</t", 0, end):
        rows = _html_rows(text, max(earliest, text.rfind(b"<tr", earliest, end)))
        return next(rows, []), rows
    opened = max(text.rfind(bracket, earliest, end - 1) for bracket in (b"[", b"("))
    rows = _bracketed_rows(text, opened + 1)
    if opened >= 0 and (header := next(rows, [])) and header[-1][1] >= end - 18 and _is_header(text, header):
        return header, rows
    rows = _line_rows(text, end - 2 - match_length(_LINE_SO_FAR, scan.backwards(end - 2, MAX_HEADER_BYTES)))
    return next(rows, []), rows


def _report(scan: Scan, field: FieldType, start: int, end: int, *, personal: bool) -> None:
    value = unescape(scan.text[start:end])
    if value in ("", "null") or not (
        field.accepts(value) or (personal and field.accepts_among_personal(value))
    ):
        return
    if field is VERSION:
        scan.exempt.append((start, end))
    elif field.cls != "secret" or ((personal or not _WORD.fullmatch(value)) and " " not in value):
        scan.add_anywhere(field.cls, field.rule, start, end)


def _confirm(types: FieldTypes, scan: Scan, end: int) -> int | None:
    if _FIELDS_VALUE.match(scan.backwards(end, 80)):
        return None
    header, rows = _table_at(scan, end)
    reached = header[-1][1] if header else end
    scan.spend(2 * len(header))
    if not _is_header(scan.text, header):
        return reached
    names = [scan.text[start:stop] for start, stop in header]
    columns = [(column, field) for column, name in enumerate(names) if (field := types.of(name[:64]))]
    if not all(map(_PLAIN_NAME.fullmatch, names)):  # lines of code can pass for a table
        columns = [(column, field) for column, field in columns if field.cls != "secret"]
    if len(names) == 1:  # as can any heading
        columns = [(column, field) for column, field in columns if field is NAME]
    personal = PERSONAL.search(b" ".join(names).lower()) is not None
    for row in rows if columns else ():
        scan.spend(len(row) + 10 * len(columns))
        for column, field in columns:
            if column < len(row):
                _report(scan, field, *row[column], personal=personal)
        reached = row[-1][1] if row else reached
    return reached


def triggers(types: FieldTypes) -> list[Trigger]:
    in_brackets = rb"""\\*["'`](?:[,;\])]|\\+[nrt])|, (?i:e-?mail|phone|age\b)"""
    in_lines = rb"[,;](?:[^ \\]|\\+\x22)| [,;]| *(?:\||\xe2\x94\x82)|\\+[trn]|  [ A-Za-z]"
    after = b"|".join([in_brackets, in_lines, b"</t"])
    confirm = partial(_confirm, types)
    patterns = [b"%b(?:%b)" % (ending, after) for ending in types.column_endings]
    return [Trigger(pattern, confirm, cost=80) for pattern in (*patterns, rb"\) (?i:values)\b")]
