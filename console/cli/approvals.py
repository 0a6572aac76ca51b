"""`customs approvals`: the calls that wait for a person."""

from datetime import UTC, datetime

import click

from console.cli.base import Installation, group
from console.cli.options import format_option
from console.operator import local_operator
from console.output import print_rows, say
from console.services.review import MAX_REASON_CHARACTERS
from console.services.shared import changing
from detectors import Scanner
from gateway.approvals.requests import Request, Requests
from schemas.errors import CustomsError

COLUMNS = ("id", "time", "person", "agent", "route", "tool", "why")

id_argument = click.argument("request_id", metavar="ID")
reason_option = click.option("--reason", default="", help="For the record and, in a denial, for the model.")


@group()
def approvals() -> None:
    """Decide held calls as an operator. People decide their own at the link that their agent gives them."""


@approvals.command("list")
@format_option
async def list_approvals(here: Installation, output_format: str) -> None:
    """List the calls that wait, the oldest first.

    $ customs approvals list --format jsonl
    """
    async with changing(here.config) as parts:
        found = await (requests := Requests(*parts)).all()
    rows = (
        {
            name: getattr(it, name)
            for name in ("id", "person", "name", "agent", "route", "tool", "why", "groups")
        }
        | {name: datetime.fromtimestamp(getattr(it, name), UTC) for name in ("time", "expires")}
        | {"call_id": it.call, "url": requests.url(it)}
        for it in found
        if it.status == "waiting"
    )
    print_rows(rows, COLUMNS, output_format)


@approvals.command()
@id_argument
async def show(here: Installation, request_id: str) -> None:
    """Print a waiting call's exact arguments. They may hold personal data; secrets are masked.

    $ customs approvals show 4f1c09d2b7a3e856
    """
    async with changing(here.config) as parts:
        details = await (requests := Requests(*parts)).details(request := await _find(requests, request_id))
    say(f"{request.agent}, for {request.person}: {request.route}/{request.tool}")
    say(f"Held because {request.why}")
    say(details.arguments if details else "(the agent must repeat the call)")


@approvals.command()
@id_argument
@reason_option
async def approve(here: Installation, request_id: str, reason: str) -> None:
    """Let a call run once, when its agent repeats it.

    $ customs approvals approve 4f1c09d2b7a3e856
    """
    await _decide(here, request_id, True, reason)


@approvals.command()
@id_argument
@reason_option
async def deny(here: Installation, request_id: str, reason: str) -> None:
    """Refuse a call, and its repeats until the request expires.

    $ customs approvals deny 4f1c09d2b7a3e856 --reason "ask finance first"
    """
    await _decide(here, request_id, False, reason)


async def _find(requests: Requests, request_id: str) -> Request:
    if not (request := await requests.find(request_id.strip().lower())):
        raise CustomsError(f"no call {request_id} waits; see `customs approvals list`")
    return request


async def _decide(here: Installation, request_id: str, approve: bool, reason: str) -> None:
    reason = reason and Scanner(here.config.classes).mask_text(reason, "injection")[:MAX_REASON_CHARACTERS]
    async with changing(here.config) as parts:
        request = await _find(requests := Requests(*parts), request_id)
        await requests.decide(request, approve, local_operator(), reason)
    say(f"{'Approved' if approve else 'Denied'} {request.route}/{request.tool} for {request.person}")
