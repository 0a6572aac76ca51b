"""`customs audit erase`."""

import asyncio
import getpass
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from console.cli.audit.shared import current_config, own_trust
from console.cli.options import config_option
from console.output import write_table
from console.services import queries
from infra.control import ControlState
from infra.keys import Keys
from infra.log import open_log
from infra.store import Store, open_store
from processors.evidence import erasure
from processors.evidence.reading import newest_checkpoints
from schemas import events
from schemas.chain import CALL_ID, Erasures, Signer
from schemas.config import Config
from schemas.control import Control
from schemas.errors import CustomsError
from schemas.log import Topic

PREVIEW_CALLS = 10
MAX_CALLS = 1000
CHAINING_SECONDS = 10


@click.command()
@config_option
@click.option("--person", help="Erase the bodies of everything recorded for this person until now.")
@click.option(
    "--call", "calls", multiple=True, metavar="CALL_ID", help="Erase this call's bodies. May be repeated."
)
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def erase(config_path: Path, person: str | None, calls: Sequence[str], dry_run: bool, yes: bool) -> None:
    """Remove stored payloads and fingerprints for good. The records stay, and the chain still verifies.

    \b
    Examples:
      customs audit erase --person ada --dry-run
      customs audit erase --call 01a2d7d4e235ac47c6a3799f00000000 --yes
    """
    calls = sorted({call.strip().lower() for call in calls})
    if bool(person) == bool(calls):
        raise click.UsageError("give either --person or --call")
    if len(calls) > MAX_CALLS or not all(map(CALL_ID.fullmatch, calls)):
        raise click.UsageError(f"--call takes a call's id, which is 32 hex digits, at most {MAX_CALLS} times")
    config = current_config(config_path)
    subject: dict[str, Any] = {"person": person} if person else {"calls": calls}
    signed = Signer(Keys(config).ring("checkpoint")[0]).sign("erasure", time=events.now(), **subject)
    rules = Erasures()
    rules.learn(signed, own_trust(config))

    with open_store(config) as store:
        newest_checkpoints(store, own_trust(config))  # the rule must be signed by the store's own key
        bodies = _preview(store, rules, person, calls)
    if dry_run:
        return
    if not yes:
        _confirm()

    detail = {"signed": signed, "bodies": bodies, "by": getpass.getuser()}
    record = events.new_record("erasure", {"person": person or "", "detail": detail})
    asyncio.run(_announce(config, record, signed))
    with open_store(current_config(config_path)) as store:
        # Once the processors have chained the erasure, they store no more of these bodies.
        chained, deadline = (
            "SELECT count() FROM records WHERE call_id = {call:String}",
            time.monotonic() + CHAINING_SECONDS,
        )
        while not store.value(chained, {"call": record["call"]}) and time.monotonic() < deadline:
            time.sleep(0.2)
        erasure.purge(store, rules)
        erasure.wait_for_old_parts(store)
        if left := erasure.covered_bodies(store, rules):
            raise CustomsError(f"the erasure is recorded, but {left:,} bodies are still stored. Erase again")
    click.echo(
        f"Erased {bodies:,} bodies; no part of the store holds them. Recorded as event {record['call']}."
    )
    if config.kafka:
        click.echo("Kafka keeps its copies until the events topic's retention has passed.", err=True)


def _preview(store: Store, rules: Erasures, person: str | None, calls: Sequence[str]) -> int:
    query = "SELECT DISTINCT call_id FROM records WHERE call_id IN {calls:Array(String)}"
    for call in sorted({*calls} - {row["call_id"] for row in store.query(query, {"calls": list(calls)})}):
        raise CustomsError(f"no call has the id {call}, so nothing was erased")
    if person and not store.value(
        "SELECT 1 FROM records WHERE person = {person:String} LIMIT 1", {"person": person}
    ):
        raise CustomsError(
            "that person has no records, so nothing was erased. To erase a data subject's value, find its "
            "calls with `customs audit lineage --value`"
        )
    bodies = erasure.covered_bodies(store, rules)
    chosen = [queries.Filter(person=person)] if person else [queries.Filter(call_id=call) for call in calls]
    total = queries.count(store, chosen[0]) if person else len(calls)
    rows = [
        row for which in chosen[-PREVIEW_CALLS:] for row in queries.page(store, which, PREVIEW_CALLS)[::-1]
    ]
    click.echo(f"This removes {bodies:,} bodies, of {total:,} calls. The latest:")
    write_table(rows, ("call_id", "time", "person", "agent", "route", "method", "target"), sys.stdout)
    return bodies


def _confirm() -> None:
    try:
        if click.confirm("Erase them? This cannot be undone", err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise CustomsError("nothing was erased; --yes erases without asking")


async def _announce(config: Config, record: events.Record, signed: str) -> None:
    async with open_log(config) as log, ControlState(config, Keys(config), log) as control:
        await log.append(Topic.EVENTS, record["person"], events.encode(record))
        await control.publish(Control.decision("erasure", record["call"], signed=signed))
