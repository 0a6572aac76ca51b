"""`customs audit erase`."""

import asyncio
from collections.abc import Sequence

import click

from console.cli.base import Installation, command
from console.operator import local_operator
from console.output import print_rows, warn
from console.services import people
from console.services.evidence import Erasure
from infra.log import damaged
from schemas.chain import CALL_ID
from schemas.errors import CustomsError

MAX_CALLS = 1000


@command()
@click.option("--person", help="Erase the bodies of everything recorded for this person until now.")
@click.option(
    "--call", "calls", multiple=True, metavar="CALL_ID", help="Erase this call's bodies. May be repeated."
)
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def erase(here: Installation, person: str | None, calls: Sequence[str], dry_run: bool, yes: bool) -> None:
    """Remove stored payloads and fingerprints for good. The records stay, and the chain still verifies.

    Erasing a person also revokes their connections, and forgets their approvals and destinations.

    $ customs audit erase --person ada --dry-run
    $ customs audit erase --call 01a2d7d4e235ac47c6a3799f00000000 --yes
    """
    from console.services.shared import erase_person

    calls = sorted({call.strip().lower() for call in calls})
    if bool(person) == bool(calls):
        raise click.UsageError("give either --person or --call")
    if len(calls) > MAX_CALLS or not all(map(CALL_ID.fullmatch, calls)):
        raise click.UsageError(f"--call takes a call's id, which is 32 hex digits, at most {MAX_CALLS} times")
    with here.store() as store:
        erasure = Erasure(here.config, (people.one(store, person) or person) if person else None, calls)
        bodies, total, latest = erasure.preview(store)
    click.echo(f"This removes {bodies:,} bodies, of {total:,} calls. The latest:")
    print_rows(latest, ("call_id", "time", "person", "agent", "route", "method", "target"), "table")
    for copy in damaged.copies(here.config.data_dir):
        click.echo(f"It also deletes {copy}, a damaged copy that may hold them.")
    if dry_run:
        return
    if not (yes or _confirmed()):
        raise CustomsError("nothing was erased; --yes erases without asking")
    if erasure.person and (
        revoked := asyncio.run(erase_person(here.config, erasure.person, local_operator()))
    ):
        click.echo(f"Revoked {revoked:,} of their connections.")
    event_id = asyncio.run(erasure.announce(bodies))
    with here.store() as store:
        erasure.carry_out(store, event_id)
        named = erasure.names_left(store)
    click.echo(f"Erased {bodies:,} bodies; no part of the store holds them. Recorded as event {event_id}.")
    if named:
        warn(
            f"{named:,} of the calls also name someone in their target or reason. That is in the chain, and "
            "cannot be erased. Pages and commands mask it, but SQL and exports show it."
        )
    if here.config.kafka:
        warn("Kafka keeps its copies until the events topic's retention has passed.")


def _confirmed() -> bool:
    try:
        return click.confirm("Erase them? This cannot be undone", err=True)
    except click.Abort:
        click.echo(err=True)
        return False
