"""`customs audit lineage`."""

import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import click

from console.cli.audit.shared import check_order, current_config, time_range
from console.cli.options import config_option, format_option
from console.output import cell, print_rows
from console.services import queries
from infra.keys import Keys
from infra.store import Row, open_store

CALL_COLUMNS = ("time", "person", "agent", "route", "method", "target", "decision", "outcome")
DECISION_COLUMNS = ("decision_id", "decision_time", "operation", "model", "link", "inferred")
FLOW_COLUMNS = ("time", "person", "agent", "direction", "route", "target", "class", "action", "outcome")
SOURCE_COLUMNS = ("from_route", "from_target")


@click.command()
@config_option
@click.option("--person", help="Show this person's calls under the model decisions behind them.")
@click.option(
    "--value", help="Follow an email address or another detected value. - reads it from standard input."
)
@time_range
@format_option
def lineage(
    config_path: Path,
    person: str | None,
    value: str | None,
    since: datetime | None,
    until: datetime | None,
    output_format: str,
) -> None:
    """Show why a person's calls were made, or where a value went.

    \b
    Examples:
      customs audit lineage --person ada --since 7d
      customs audit lineage --value jane@example.com
    """
    if person is None and value is None:
        raise click.UsageError("give --person or --value")
    check_order(since, until)
    config = current_config(config_path)
    with open_store(config) as store:
        if value is not None:
            value = (sys.stdin.read().removeprefix("\ufeff") if value == "-" else value).strip()
            which = queries.Filter(since, until, person=person)
            rows = queries.flows(store, Keys(config).ring("fingerprint"), value, which)
            ids = ("call_id", "from_call") if output_format == "csv" else ()
            print_rows(rows, (*FLOW_COLUMNS, *SOURCE_COLUMNS, *ids), output_format)
            if len(rows) == queries.MAX_SIGHTINGS:
                click.echo(
                    f"These are the latest {len(rows):,} sightings; --until shows earlier ones.", err=True
                )
            elif not rows:
                click.echo(
                    "No call holds that value. Only whole values that a detector found are indexed.", err=True
                )
        elif person is not None:
            calls = queries.lineage(store, person, since, until)
            if output_format != "table":
                print_rows(calls, ("call_id", *CALL_COLUMNS, *DECISION_COLUMNS), output_format)
            elif not print_timeline(calls):
                click.echo(
                    "No calls for that person. To follow a data subject's value, use --value.", err=True
                )


def print_timeline(calls: Iterable[Row]) -> bool:
    """Prints each call under its decision, and says whether there were any."""
    heading = None
    for call in calls:
        if heading != (call["decision_id"], call["agent"]):
            heading = (call["decision_id"], call["agent"])
            if call["decision_id"]:
                what = f"{cell(call['operation'])} {cell(call['model'])}".strip() or "decision"
                click.echo(f"{_second(call['decision_time'])}  {cell(call['agent'])}: {what}")
            else:
                click.echo(f"{'':19}  {cell(call['agent'])}: no decision was reported")
        classes = sorted({*call["argument_classes"], *call["result_classes"]})
        parts = (
            f"{call['route']} {call['method']} {call['target']}".strip(),
            call["decision"] + (f" ({', '.join(classes)})" if classes else ""),
            call["outcome"],
            "[inferred from the time]" if call["inferred"] else "",
        )
        click.echo(f"{_second(call['time'])}    -> {'  '.join(map(cell, parts)).rstrip()}")
    return heading is not None


def _second(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
