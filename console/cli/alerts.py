import asyncio
import itertools
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

import click
from cachetools import LRUCache

from console.cli.base import Installation, command
from console.cli.options import formats, keyword, since_option
from console.output import cell, csv_lines, print_rows, printable, warn
from console.services.masking import without_names
from infra.log import open_log
from infra.tasks import pause, run_together
from processors.runners.embedded import catch_up
from processors.stages.rules.groups import MAX_GROUPS
from schemas.alerts import SEVERITIES, TOPICS, Alert, Severity, latest
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Log, Topic

FACTS = ("time", "severity", "rule", "count")
ABOUT = ("person", "agent", "route", "target")
TABLE_ROWS = 100
RETRY_SECONDS = 5

Wanted = Callable[[Alert], bool]


@command()
@click.option(
    "-f", "--follow", is_flag=True, help="Go on printing alerts as they are raised or their counts grow."
)
@keyword("--severity", among=SEVERITIES, default=SEVERITIES[0], help="At least this.")
@since_option
@click.option(
    "--limit", type=click.IntRange(0), help=f"Only the latest. A table shows {TABLE_ROWS} by default."
)
@formats("ocsf", help="ocsf prints each finding as the topics hold it.")
def alerts(
    here: Installation,
    follow: bool,
    severity: Severity,
    since: datetime | None,
    limit: int | None,
    output_format: str,
) -> None:
    """Print the last 30 days' alerts, oldest first.

    They are read from the log, so ClickHouse need not be up. Older ones are in its `alerts` table.

    $ customs alerts --severity high --since 1d
    $ customs alerts --follow --format ocsf
    """
    severities = SEVERITIES[SEVERITIES.index(severity) :]
    oldest = since.timestamp() * 1e6 if since else 0

    def wanted(alert: Alert) -> bool:
        return alert.severity in severities and max(alert.time, alert.last_time) >= oldest

    try:
        catch_up(here.config, ["rules"])
    except CustomsError as error:
        warn(f"customs: the latest alerts may be missing: {printable(str(error))}")
    limit = TABLE_ROWS if limit is None and output_format == "table" else limit
    with suppress(KeyboardInterrupt):
        asyncio.run(_show(here.config, wanted, limit, output_format, follow))


async def logged(log: Log) -> list[Alert]:
    """Each alert in the log as it last stood, the oldest first."""
    found: dict[str, Alert] = {}
    for topic in TOPICS:
        async for entries in log.read(topic):
            latest(entries, found)
    return sorted(found.values(), key=lambda alert: alert.time)


async def _show(config: Config, wanted: Wanted, limit: int | None, output_format: str, follow: bool) -> None:
    async def keep_printing(topic: Topic) -> None:
        while True:
            try:
                async for entries in log.read(topic, follow=True):
                    news = [each for each in latest(entries).values() if each.count > counts.get(each.id, 0)]
                    counts.update({alert.id: alert.count for alert in news})
                    _print(filter(wanted, news), output_format, header=False, aligned=False)
            except CustomsError as error:
                warn(f"customs: {printable(str(error))}; trying again")
                await pause(RETRY_SECONDS)

    async with open_log(config) as log:
        found = await logged(log)
        chosen = list(filter(wanted, found))
        shown = chosen if limit is None else chosen[max(0, len(chosen) - limit) :]
        _print(shown, output_format, header=True, aligned=not follow)
        if follow:
            counts: LRUCache[str, int] = LRUCache(len(found) + MAX_GROUPS)
            counts.update({alert.id: alert.count for alert in found})
            await run_together(*map(keep_printing, TOPICS))
        elif len(shown) < len(chosen) and output_format == "table":
            warn(f"These are the latest {len(shown)} of {len(chosen):,} alerts; --limit shows more.")
        elif not chosen and output_format == "table":
            warn("No alerts.")


def _print(chosen: Iterable[Alert], output_format: str, *, header: bool, aligned: bool) -> None:
    rows = (without_names(alert.row()) for alert in chosen)
    if output_format == "ocsf":
        print_rows((alert.finding() for alert in chosen), (), "jsonl")
    elif output_format == "csv":
        lines = csv_lines(rows, (*FACTS, *ABOUT, "title", "message", "id"))
        sys.stdout.writelines(itertools.islice(lines, 0 if header else 1, None))
    elif output_format == "jsonl" or aligned:
        print_rows(rows, (*FACTS, *ABOUT, "message"), output_format)
    else:
        for row in rows:
            about = " ".join(filter(None, (cell(row[name]) for name in ABOUT)))
            what = f"{row['severity']:8}  {cell(row['rule'])} x{row['count']}"
            print(f"{row['time']:%Y-%m-%d %H:%M:%S}  {what}  {about}  {cell(row['message'])}")
    sys.stdout.flush()
