"""The commands that read the record: `customs audit calls`, `show` and `lineage`."""

import sys
from collections.abc import Iterable
from datetime import datetime

import click

from console.cli.base import Installation, command
from console.cli.options import format_option, keyword, time_range
from console.output import cell, print_rows, warn
from console.services import queries
from console.services.lineage import MAX_SIGHTINGS, fingerprints_of, sightings, timeline
from infra.store import Row
from schemas.errors import CustomsError
from schemas.events import STRENGTH

TABLE_ROWS = 100

TABLE_COLUMNS = ("time", "person", "agent", "call", "decision", "notes")
CALL_COLUMNS = ("time", "person", "agent", "route", "method", "target", "decision", "outcome")
DECISION_COLUMNS = ("decision_id", "decision_time", "operation", "model", "link", "inferred")
FLOW_COLUMNS = ("time", "person", "agent", "direction", "route", "target", "class", "action", "outcome")
SOURCE_COLUMNS = ("from_route", "from_target")


@command()
@click.option("--person", help="Only this person's calls. Give an id or a display name.")
@click.option("--agent", help="Only this agent's.")
@click.option("--route", help="Only those to this route.")
@click.option("--target", help="Only those to this tool, prompt or resource.")
@click.option("--class", "cls", metavar="CLASS", help="Only those in which this class was found.")
@keyword("--decision", among=list(STRENGTH))
@time_range
@click.option(
    "--limit",
    type=click.IntRange(min=0, max=2**63 - 1),
    metavar="N",
    help=f"Only the most recent N. A table shows {TABLE_ROWS} unless told otherwise.",
)
@format_option
def calls(here: Installation, which: queries.Filter, limit: int | None, output_format: str) -> None:
    """Print one row for each call, oldest first.

    $ customs audit calls --since 2h --decision block
    $ customs audit calls --person ada --format jsonl
    """
    with here.store() as store:
        if output_format != "table":
            print_rows(queries.calls(store, which, limit), queries.CSV_COLUMNS, output_format)
            return
        rows = list(queries.calls(store, which, TABLE_ROWS if limit is None else limit))
        total = queries.count(store, which) if limit is None and len(rows) == TABLE_ROWS else 0
    for row in rows:
        classes = sorted({*row["argument_classes"], *row["result_classes"], *row["deep_classes"]})
        row["call"] = f"{row['route']} {row['target'] or row['method']}"
        cause = classes if classes and row["decision"] != "block" else [row["rule"]]
        unusual = row["outcome"] not in ("ok", "accepted", "not_forwarded")
        row["person"] += " (unattended)" * row["unattended"]
        row["notes"] = " ".join([*cause, f"(outcome: {row['outcome']})" * unusual]).strip()
    print_rows(rows, TABLE_COLUMNS, output_format)
    if total > len(rows):
        warn(f"These are the latest {len(rows)} of {total:,} calls; --limit shows more.")


@command()
@click.argument("call_id")
def show(here: Installation, call_id: str) -> None:
    """Print one call's events as JSON lines, with their masked payloads.

    $ customs audit show 01a2d7d4e235ac47c6a3799f00000000
    """
    with here.store() as store:
        found = queries.call_events(store, call_id.strip().lower())
    if not found:
        raise CustomsError("no call has that id; `customs audit calls --format jsonl` prints the ids")
    print_rows(found, (), "jsonl")
    if found[-1].get("more_follow"):
        warn(f"These are its first {len(found)} events; `customs audit export` holds them all.")


@command()
@click.option("--person", help="Show this person's calls under the model decisions behind them.")
@click.option(
    "--value", help="Follow an email address or another detected value. - reads it from standard input."
)
@time_range
@format_option
def lineage(here: Installation, value: str | None, which: queries.Filter, output_format: str) -> None:
    """Show why a person's calls were made, or where a value went.

    $ customs audit lineage --person ada --since 7d
    $ customs audit lineage --value jane@example.com
    """
    if which.person is None and value is None:
        raise click.UsageError("give --person or --value")
    with here.store() as store:
        if value is not None:
            value = sys.stdin.read().removeprefix("\ufeff") if value == "-" else value
            rows = sightings(store, fingerprints_of(here.keys.ring("fingerprint"), value), which)
            ids = ("call_id", "from_call") if output_format == "csv" else ()
            print_rows(rows, (*FLOW_COLUMNS, *SOURCE_COLUMNS, *ids), output_format)
            if len(rows) == MAX_SIGHTINGS:
                warn(f"These are the latest {len(rows):,} sightings; --until shows earlier ones.")
            elif not rows:
                warn("No call holds that value. Only whole values that a detector found are indexed.")
            return
        made = timeline(store, which)
        if output_format != "table":
            print_rows(made, ("call_id", *CALL_COLUMNS, *DECISION_COLUMNS), output_format)
        elif not _print_timeline(made):
            warn("No calls for that person. To follow a data subject's value, use --value.")


def _print_timeline(made: Iterable[Row]) -> bool:
    """Prints each call under its decision, and says whether there were any."""
    heading = None
    for call in made:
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
            f"[inferred from the {'trace' if call['link'] == 'trace' else 'time'}]"
            if call["inferred"]
            else "",
        )
        click.echo(f"{_second(call['time'])}    -> {'  '.join(map(cell, parts)).rstrip()}")
    return heading is not None


def _second(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
