import asyncio
import io
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from console import output
from console.cli.options import Time, config_option
from infra.config_file import load_config
from infra.log import open_log
from infra.tasks import pause, run_together
from processors.runners.embedded import catch_up
from processors.stages.rules.groups import MAX_GROUPS
from schemas.alerts import SEVERITIES, TOPICS, Alert, Severity, latest
from schemas.bounded import Bounded
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Log, Topic

COLUMNS = (
    "time",
    "severity",
    "rule",
    "count",
    "person",
    "agent",
    "route",
    "target",
    "title",
    "message",
    "id",
)
TABLE_COLUMNS = ("time", "severity", "rule", "count", "person", "agent", "route", "target", "message")
TABLE_ROWS = 100

Wanted = Callable[[Alert], bool]


@click.command()
@config_option
@click.option(
    "-f", "--follow", is_flag=True, help="Go on printing alerts as they are raised or their counts grow."
)
@click.option(
    "--severity",
    type=click.Choice(SEVERITIES, case_sensitive=False),
    default=SEVERITIES[0],
    help="At least this.",
)
@click.option("--since", type=Time(), help="An age such as 2h, a date or a time.")
@click.option(
    "--limit", type=click.IntRange(0), help=f"Only the latest. A table shows {TABLE_ROWS} by default."
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "jsonl", "csv", "ocsf"], case_sensitive=False),
    default="table",
    show_default=True,
    help="ocsf prints each finding as the topics hold it.",
)
def command(
    config_path: Path,
    follow: bool,
    severity: Severity,
    since: datetime | None,
    limit: int | None,
    output_format: str,
) -> None:
    """Print the last 30 days' alerts, oldest first.

    They are read from the log, so ClickHouse need not be up. Older ones are in its `alerts` table.

    \b
    Examples:
      customs alerts --severity high --since 1d
      customs alerts --follow --format ocsf
    """
    config = load_config(config_path)
    severities = SEVERITIES[SEVERITIES.index(severity) :]
    oldest = since.timestamp() * 1e6 if since else 0

    def wanted(alert: Alert) -> bool:
        return alert.severity in severities and max(alert.time, alert.last_time) >= oldest

    try:
        catch_up(config, ["rules"])
    except CustomsError as error:
        click.echo(f"customs: the latest alerts may be missing: {output.printable(str(error))}", err=True)
    limit = TABLE_ROWS if limit is None and output_format == "table" else limit
    with suppress(KeyboardInterrupt):
        asyncio.run(_show(config, wanted, limit, output_format, follow))


async def _show(config: Config, wanted: Wanted, limit: int | None, output_format: str, follow: bool) -> None:
    async with open_log(config) as log:
        found: dict[str, Alert] = {}
        ends: dict[str, int] = {}
        for topic in TOPICS:
            async for entries in log.read(topic):
                latest(entries, found)
                ends |= {entry.source: entry.offset + 1 for entry in entries}
        alerts = sorted(filter(wanted, found.values()), key=lambda alert: alert.time)
        shown = alerts if limit is None else alerts[max(0, len(alerts) - limit) :]
        _print(shown, output_format, header=True, aligned=not follow)
        if follow:
            counts: Bounded[str, int] = Bounded(MAX_GROUPS)
            for alert in alerts:
                counts.put(alert.id, alert.count)
            await run_together(
                *(_follow(log, topic, ends, counts, wanted, output_format) for topic in TOPICS)
            )
        elif not alerts and output_format == "table":
            click.echo("No alerts.", err=True)


async def _follow(
    log: Log,
    topic: Topic,
    ends: dict[str, int],
    counts: Bounded[str, int],
    wanted: Wanted,
    output_format: str,
) -> None:
    while True:
        try:
            async for entries in log.read(topic, follow=True):
                alerts = latest(
                    entry for entry in entries if entry.offset >= ends.get(entry.source, 0)
                ).values()
                news = [alert for alert in alerts if wanted(alert) and alert.count > counts.get(alert.id, 0)]
                for alert in news:
                    counts.put(alert.id, alert.count)
                _print(news, output_format, header=False, aligned=False)
        except CustomsError as error:
            click.echo(f"customs: {output.printable(str(error))}; trying again", err=True)
            await pause(5)


def _print(alerts: Iterable[Alert], output_format: str, *, header: bool, aligned: bool) -> None:
    rows = (alert.row() for alert in alerts)
    if output_format == "ocsf":
        output.write_jsonl((alert.finding() for alert in alerts), sys.stdout)
    elif output_format == "csv":
        text = io.StringIO()
        output.write_csv(rows, COLUMNS, text)
        sys.stdout.write(text.getvalue() if header else text.getvalue().partition("\n")[2])
    elif output_format == "jsonl" or aligned:
        output.print_rows(rows, TABLE_COLUMNS, output_format)
    else:
        for row in rows:
            about = " ".join(filter(None, (output.cell(row[name]) for name in TABLE_COLUMNS[4:8])))
            what = f"{row['severity']:8}  {output.cell(row['rule'])} x{row['count']}"
            print(f"{row['time']:%Y-%m-%d %H:%M:%S}  {what}  {about}  {output.cell(row['message'])}")
    sys.stdout.flush()
