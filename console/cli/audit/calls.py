"""`customs audit calls` and `customs audit show`."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

from console.cli.audit.shared import check_order, current_config, time_range
from console.cli.options import config_option, format_option
from console.output import print_rows
from console.services import queries
from infra.store import open_store
from schemas.errors import CustomsError
from schemas.events import STRENGTH

TABLE_ROWS = 100

TABLE_COLUMNS = ("time", "person", "agent", "call", "decision", "notes")
CSV_COLUMNS = (
    *("call_id", "time", "person", "issuer", "agent", "server", "method", "target"),
    *(
        "argument_classes",
        "result_classes",
        "deep_classes",
        "classified",
        "decision",
        "step",
        "rule",
        "reason",
    ),
    *("outcome", "status", "duration_us", "protocol_version", "policy_version", "trace_id"),
    *("chain", "seq", "prev_hash", "hash"),
)


@click.command()
@config_option
@click.option("--person", help="Only this person's calls.")
@click.option("--agent", help="Only this agent's.")
@click.option("--route", help="Only those to this route.")
@click.option("--target", help="Only those to this tool, prompt or resource.")
@click.option("--class", "cls", metavar="CLASS", help="Only those in which this class was found.")
@click.option("--decision", type=click.Choice(list(STRENGTH), case_sensitive=False))
@time_range
@click.option(
    "--limit",
    type=click.IntRange(min=0, max=2**63 - 1),
    metavar="N",
    help=f"Only the most recent N. A table shows {TABLE_ROWS} unless told otherwise.",
)
@format_option
def calls(
    config_path: Path,
    since: datetime | None,
    until: datetime | None,
    limit: int | None,
    output_format: str,
    **equal: Any,
) -> None:
    """Print one row for each call, oldest first.

    \b
    Examples:
      customs audit calls --since 2h --decision block
      customs audit calls --person ada --format jsonl
    """
    check_order(since, until)
    which = queries.Filter(since, until, **equal)
    with open_store(current_config(config_path)) as store:
        if output_format != "table":
            print_rows(queries.calls(store, which, limit), CSV_COLUMNS, output_format)
            return
        rows = list(queries.calls(store, which, TABLE_ROWS if limit is None else limit))
        total = queries.count(store, which) if limit is None and len(rows) == TABLE_ROWS else 0
    for row in rows:
        classes = sorted({*row["argument_classes"], *row["result_classes"], *row["deep_classes"]})
        row["call"] = f"{row['route']} {row['target'] or row['method']}"
        cause = classes if classes and row["decision"] != "block" else [row["rule"]]
        unusual = row["outcome"] not in ("ok", "accepted", "not_forwarded")
        row["notes"] = " ".join([*cause, f"(outcome: {row['outcome']})" * unusual]).strip()
    print_rows(rows, TABLE_COLUMNS, output_format)
    if total > len(rows):
        click.echo(f"These are the latest {len(rows)} of {total:,} calls; --limit shows more.", err=True)


@click.command()
@config_option
@click.argument("call_id")
def show(config_path: Path, call_id: str) -> None:
    """Print one call's events as JSON lines, with their masked payloads.

    \b
    Example:
      customs audit show 01a2d7d4e235ac47c6a3799f00000000
    """
    with open_store(current_config(config_path)) as store:
        found = queries.call_events(store, call_id.strip().lower())
    if not found:
        raise CustomsError("no call has that id; `customs audit calls --format jsonl` prints the ids")
    print_rows(found, (), "jsonl")
