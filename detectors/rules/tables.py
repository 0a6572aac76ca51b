"""Cells that their column's header gives away: rows of JSON arrays, CSV, TSV and Markdown tables."""

import re
from collections.abc import Iterator, Sequence
from typing import Final

from detectors.decoding import unescape
from detectors.rules.field_types import PERSONAL, VERSION, FieldType, FieldTypes
from detectors.scan import SPACE, Scan, Trigger

MAX_HEADER_BYTES: Final = 2048
MAX_ODD_LINES: Final = 2  # in a row, such as blank ones or the parts of a cell with a line break

_GAP = SPACE + b"*+"
_HEADER_CELL = rb'\\*+"[^"\\]{0,64}+\\*+"'
_ARRAY_HEADER = re.compile(rb"\[%b(?:(?:%b|null)%b,?%b)++\]" % (_GAP, _HEADER_CELL, _GAP, _GAP))
_ARRAY_NAMES = re.compile(rb'"([^"\\]*)\\*"|null')
# The rows follow at once, as in a spreadsheet, or under a key of their own, perhaps after the columns' types.
_TO_ROWS = re.compile(
    rb'%b,%b(?=\[)|[^{}]{0,%d}?"(?:rows|data|values|records|results)\\*+":%b\[%b(?=\[)'
    % (_GAP, _GAP, MAX_HEADER_BYTES, _GAP, _GAP)
)
_NEXT_ROW = re.compile(rb"%b,%b(?=\[)" % (_GAP, _GAP))

# Backwards, to the start of the line or the string.
_LINE_SO_FAR = re.compile(rb'(?:(?![nr]\\)[^"\\]|\\++|"\\++(?! ?[:\[]))*+')
# A quote belongs to the line unless it looks like the end of the JSON string that holds the table.
_LINE = re.compile(
    rb'((?:[^"\\]++|\\++t|\\(?:\\\\)*+"(?!%b[}\]]|,%b\\++"\w++\\++":))*+)(\\++(?:r\\++n|[rn]))?'
    % (_GAP, _GAP)
)
_NAME = re.compile(rb'[\w .#/()*"\\\x80-\xff-]{0,64}')
_WORD = re.compile(r"\W*[A-Za-z_.]*\W*")
_CELLS = {
    separator: re.compile(rb' *+(?:\\++"([^"\\]*+)\\++"|((?:(?!%b).)*+)) *+(?:%b|\Z)' % (pattern, pattern))
    for separator, pattern in {b"|": rb"\|", b"\\t": rb"\\++t", b",": b",", b";": b";"}.items()
}

Cell = tuple[int, int, int]  # column, start, end


def _array_cells(scan: Scan, position: int, quote: bytes) -> Iterator[Cell]:
    escaped = re.escape(quote)
    cell = re.compile(
        rb'%b(?:%b((?:[^"\\]++|(?!%b)\\++"?)*+)%b|([\w.+-]++))%b([,\]])'
        % (_GAP, escaped, escaped, escaped, _GAP)
    )
    column = 0
    position += 1
    while found := cell.match(scan.text, position):
        yield column, *found.span(1 if found[2] is None else 2)
        column, position = column + 1, found.end()
        if found[3] == b"]":
            if not (row := _NEXT_ROW.match(scan.text, position)):
                return
            column, position = 0, row.end() + 1


def _split(text: bytes, start: int, end: int, separator: bytes) -> list[tuple[int, int]]:
    cells = (found for found in _CELLS[separator].finditer(text, start, end) if found[0])
    return [
        found.span(1) if found[2] is None else (found.start(2), found.start(2) + len(found[2].rstrip()))
        for found in cells
    ]


def _line_cells(scan: Scan, header: re.Match[bytes], separator: bytes, width: int) -> Iterator[Cell]:
    line: re.Match[bytes] | None = header
    odd = 0
    while odd <= MAX_ODD_LINES and line and line[2] and (line := _LINE.match(scan.text, line.end())):
        cells = _split(scan.text, *line.span(1), separator)
        odd = 0 if max(2, width - 1) <= len(cells) <= width else odd + 1
        if not odd:
            yield from ((column, *cell) for column, cell in enumerate(cells))


def _table_at(scan: Scan, end: int) -> tuple[Sequence[bytes], Iterator[Cell], int]:
    """The header's names, the cells below them, and where the header ends."""
    text = scan.text
    bracket = text.rfind(b"[", max(0, end - MAX_HEADER_BYTES), end - 1)
    header = _ARRAY_HEADER.match(text, bracket, end + MAX_HEADER_BYTES) if bracket >= 0 else None
    if header and header.end() >= end:
        rows, quote = _TO_ROWS.match(text, header.end()), re.search(rb'\\*"', header[0])
        cells = _array_cells(scan, rows.end(), quote[0]) if rows and quote else iter(())
        return _ARRAY_NAMES.findall(header[0]), cells, header.end()
    so_far = _LINE_SO_FAR.match(scan.backwards(end - 2, MAX_HEADER_BYTES))
    start = end - 2 - (so_far.end() if so_far else 0)
    line = _LINE.match(text, start, end + MAX_HEADER_BYTES)
    if not line or not line[2]:
        return (), iter(()), line.end() if line else end
    separator = max(_CELLS, key=line[1].count)
    names = [text[first:last] for first, last in _split(text, *line.span(1), separator)]
    plausible = len(names) > 1 and all(_NAME.fullmatch(name) and name.count(b" ") < 5 for name in names)
    return names, _line_cells(scan, line, separator, len(names)) if plausible else iter(()), line.end()


def _report(scan: Scan, field: FieldType, start: int, end: int) -> None:
    value = unescape(scan.text[start:end])
    # Lines of code can pass for a table, and their words for passwords.
    if (
        value in ("", "null")
        or not field.accepts(value)
        or (field.cls == "secret" and _WORD.fullmatch(value))
    ):
        return
    if field is VERSION:
        scan.exempt.append((start, end))
    else:
        scan.add_anywhere(field.cls, field.rule, start, end)


def triggers(types: FieldTypes) -> list[Trigger]:
    def confirm(scan: Scan, end: int) -> int:
        names, cells, reached = _table_at(scan, end)
        personal = any(map(PERSONAL.search, names))
        columns = {
            column: field
            for column, name in enumerate(names)
            if (field := types.of(name[:64])) and (personal or not field.needs_company)
        }
        for column, start, stop in cells if columns else ():
            reached = stop
            if field := columns.get(column):
                _report(scan, field, start, stop)
        return reached

    endings = types.endings + rb"|version|name|phone|mobile|ssn|social|phone_(?:home|work)"
    endings += rb"|(?:phone|card|security|contact)[ _]?n(?:umber|o)"
    return [Trigger(rb'(?i)(?:%b)(?:\\*"(?:[,\]]|\\+n)|[,;][^ ]| [,;]| *\||\\+[trn])' % endings, confirm)]
