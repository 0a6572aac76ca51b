import asyncio
import itertools
import time
from collections import Counter
from datetime import datetime

import click

from console.cli.alerts import logged
from console.cli.base import Installation, command
from console.cli.options import TIME
from console.services import queries
from infra.log import open_log
from infra.store import Row
from processors.sinks import ROWS_AT_ONCE, Refused, Sender
from schemas import events
from schemas.alerts import Alert
from schemas.config import Config
from schemas.errors import CustomsError, TryLater

MAX_WAITS = 5  # for one message


@command()
@click.argument("sink")
@click.option("--since", type=TIME, required=True, help="An age such as 2h, a date or a time.")
@click.option("--calls", is_flag=True, help="Send audit rows instead of alerts.")
def resend(here: Installation, sink: str, since: datetime, calls: bool) -> None:
    """Send a sink its alerts again, such as those that it refused.

    $ customs resend slack --since 2h
    $ customs resend splunk --since 2027-01-04 --calls
    """

    def send(message: Alert | list[Row]) -> None:
        """A message that the sink refuses again holds back no other."""
        count = 1 if isinstance(message, Alert) else len(message)
        for waits in itertools.count():
            sender = Sender(here.config, sink, events.now())
            try:
                if isinstance(message, Alert):
                    sender.send_alert(message)
                else:
                    sender.send_calls(message)
                outcomes["sent"] += count
                return
            except Refused as refusal:
                outcomes[str(refusal)] += count
                return
            except TryLater as error:
                if waits == MAX_WAITS or not error.seconds:
                    raise
                time.sleep(error.seconds)

    sender, outcomes = Sender(here.config, sink, events.now()), Counter[str]()
    if calls and not sender.sink.calls:
        raise CustomsError(f"{sink} takes no audit rows: it lacks `calls: true`")
    if calls:
        with here.store() as store:
            rows = queries.calls(store, queries.Filter(since=since))
            while some := list(itertools.islice(rows, ROWS_AT_ONCE)):
                send(some)
    else:
        for alert in filter(sender.wants, asyncio.run(_alerts(here.config))):
            if alert.row()["last_time"] >= since:
                send(alert)
    click.echo(f"Sent {outcomes.pop('sent', 0)} {'rows' if calls else 'alerts'}")
    if outcomes:
        raise CustomsError("; ".join(f"{why} to {count} more" for why, count in outcomes.items()))


async def _alerts(config: Config) -> list[Alert]:
    async with open_log(config) as log:
        return await logged(log)
