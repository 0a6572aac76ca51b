"""`customs connections`: people's own accounts at servers."""

from datetime import UTC, datetime

import click

from console.cli.base import Installation, group
from console.cli.options import format_option
from console.operator import local_operator
from console.output import print_rows, say
from console.services import people
from console.services.shared import changing
from gateway.connections.records import Connections
from schemas.errors import CustomsError

COLUMNS = ("route", "person", "name", "kind", "state", "agents", "scopes", "time")


@group()
def connections() -> None:
    """List and revoke people's own accounts at servers. No command shows a token."""


@connections.command("list")
@format_option
async def list_connections(here: Installation, output_format: str) -> None:
    """List each person's connections. One is outdated if its route now leads elsewhere.

    $ customs connections list --format jsonl
    """
    async with changing(here.config) as parts:
        found = await (known := Connections(*parts)).all()
    rows = (
        {name: getattr(each, name) for name in ("route", "person", "name", "issuer", "agents", "scopes")}
        | {"kind": "oauth" if each.provider else "key", "time": datetime.fromtimestamp(each.time, UTC)}
        | {"state": "connected" if known.is_current(each) else "outdated"}
        for each in found
    )
    print_rows(rows, COLUMNS, output_format)


@connections.command()
@click.argument("route")
@click.argument("person")
async def revoke(here: Installation, route: str, person: str) -> None:
    """Remove a connection from every replica within five seconds, and ask its provider to revoke it.

    PERSON is their id or their display name.

    $ customs connections revoke github alice
    """
    async with changing(here.config) as parts:
        known, wanted = Connections(*parts), person.strip().casefold()
        on_route = [each for each in await known.all() if each.route == route]
        named = (it for it in on_route if wanted in (it.person.casefold(), it.name.strip().casefold()))
        if not (meant := people.only(sorted({each.person for each in named}), person)):
            raise CustomsError(f"{person} has no connection to {route}; see `customs connections list`")
        for connection in (each for each in on_route if each.person == meant):
            await known.revoke(connection, local_operator())
    say(f"Revoked the connection of {meant} to {route}")
