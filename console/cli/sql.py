"""`customs sql`."""

import itertools
import sys
from pathlib import Path

import click

from console.cli.audit.shared import current_config
from console.cli.options import config_option, format_option
from console.output import print_rows
from infra.store import open_store, readonly

TABLE_ROWS = 1000


@click.command("sql")
@config_option
@click.argument("query")
@format_option
def command(config_path: Path, query: str, output_format: str) -> None:
    """Run one SELECT over the views, such as calls, lineage, spans, events and chains.

    It cannot write, and cannot read files, URLs or payloads. - reads QUERY from standard input.

    \b
    Examples:
      customs sql "SELECT agent, decision, count() FROM calls GROUP BY ALL"
      customs sql --format csv - < report.sql
    """
    text = (sys.stdin.read() if query == "-" else query).removeprefix("\ufeff")
    with open_store(current_config(config_path)) as store:
        rows = readonly.run(store, text)
        first = list(itertools.islice(rows, TABLE_ROWS))
        if not first:
            click.echo("No rows.", err=True)
        elif output_format != "table":
            print_rows(itertools.chain(first, rows), list(first[0]), output_format)
        else:
            print_rows(first, list(first[0]), output_format)
            if next(rows, None):
                click.echo(
                    f"These are the first {TABLE_ROWS:,} rows; --format csv or jsonl prints all.", err=True
                )
        rows.close()
