"""Prints rows so that text from traffic stays text, in a terminal and in a spreadsheet."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

import click
import orjson

from schemas.text import printable as printable

Row = Mapping[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@")
_JSON_OPTIONS = orjson.OPT_UTC_Z | orjson.OPT_NAIVE_UTC | orjson.OPT_NON_STR_KEYS


def cell(value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, datetime):
        moment = value.astimezone(UTC) if value.tzinfo else value
        return f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, list | tuple):
        return " ".join(map(cell, value))
    return "" if value is None else printable(str(value))


def _json_lines(rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        try:
            line = orjson.dumps(row, default=cell, option=_JSON_OPTIONS).decode()
        except TypeError:  # an integer of more than 64 bits
            line = json.dumps(row, default=cell)
        yield printable(line) + "\n"


def csv_lines(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[str]:
    """The header, then each row. Text that a spreadsheet would run as a formula gets a leading quote."""

    def defused(value: Any) -> str:
        text = cell(value)
        runs = text.lstrip().startswith(_FORMULA_STARTS) and not isinstance(value, int | float)
        return f"'{text}" if runs else text

    writer = csv.writer(SimpleNamespace(write=str), lineterminator="\n")  # so `writerow` returns its line
    yield writer.writerow(map(defused, columns))
    yield from (writer.writerow(defused(row.get(column)) for column in columns) for row in rows)


def _table_lines(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[str]:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def shown(value: Any) -> Text:
        return Text(cell(value)[:19].replace("T", " ") if isinstance(value, datetime) else cell(value))

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(Text(printable(column.upper())), overflow="fold")
    for row in rows:
        table.add_row(*(shown(row.get(column)) for column in columns))
    # Into a pipe, each row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    return (f"{line.rstrip()}\n" for line in captured.get().splitlines())


def print_rows(rows: Iterable[Row], columns: Sequence[str], output_format: str) -> None:
    """`jsonl` prints every field of each row; `csv` and `table` print the given columns."""
    if output_format == "jsonl":
        sys.stdout.writelines(_json_lines(rows))
    else:
        sys.stdout.writelines((csv_lines if output_format == "csv" else _table_lines)(rows, columns))


def say(text: str) -> None:
    """Prints one line of the result, which may quote traffic."""
    click.echo(printable(text))


def warn(text: str) -> None:
    """Prints a remark that is no part of the result, on standard error."""
    click.echo(text, err=True)
