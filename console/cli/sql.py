"""`customs sql`."""

import itertools
import sys

import click

from console.cli.base import Installation, command
from console.cli.options import format_option
from console.output import print_rows, warn
from infra.store import readonly

TABLE_ROWS = 1000


@command()
@click.argument("query")
@format_option
def sql(here: Installation, query: str, output_format: str) -> None:
    """Run one SELECT over the views, such as calls, lineage, spans, events and chains.

    It cannot write, and cannot read files, URLs or payloads. - reads QUERY from standard input.

    $ customs sql "SELECT agent, decision, count() FROM calls GROUP BY ALL"
    $ customs sql --format csv - < report.sql
    """
    text = (sys.stdin.read() if query == "-" else query).removeprefix("\ufeff")
    with here.store() as store:
        rows = readonly.run(store, text)
        first = list(itertools.islice(rows, TABLE_ROWS))
        if not first:
            warn("No rows.")
        elif output_format != "table":
            print_rows(itertools.chain(first, rows), list(first[0]), output_format)
        else:
            print_rows(first, list(first[0]), output_format)
            if next(rows, None):
                warn(f"These are the first {TABLE_ROWS:,} rows; --format csv or jsonl prints all.")
        rows.close()
