"""`customs tools`, `agents` and `people`: an operator's decisions about what may run."""

from contextlib import suppress
from dataclasses import asdict

import click

from console.cli.base import Installation, group
from console.cli.options import format_option
from console.operator import local_operator
from console.output import print_rows, printable, say, warn
from console.parsing import choose
from console.services import people as known_people
from console.services.async_store import AsyncStore
from console.services.pattern_cache import reuse_patterns
from console.services.review import Review, Suspension, ToolState, distinct, reviewing
from infra.store import Row, StoreUnavailable, open_store
from schemas.errors import ConfigError, CustomsError
from schemas.globs import Globs

TOOL_COLUMNS = ("route", "tool", "state", "pinned", "waiting", "time", "person")
SUSPENSION_COLUMNS = ("suspended", "reason", "by", "time")
LOOKUP_SECONDS = 10

names_argument = click.argument("names", nargs=-1, metavar="[ROUTE] TOOL")
digest_option = click.option(
    "--digest", help="The definition that you reviewed, in case the server has changed it since."
)
resume_option = click.option("--resume", is_flag=True, help="End the suspension instead.")
reason_option = click.option("--reason", default="", help="For the record.")


def _named(review: Review, names: tuple[str, ...]) -> list[ToolState]:
    """The states of the tool named as `ROUTE TOOL`, as `ROUTE/TOOL` or, if one route has it, as `TOOL`."""
    if not names:
        raise ConfigError("name a tool; `customs tools list` shows them")
    name = "/".join(names)
    states = [state for state in review.tools() if name in (state.tool, f"{state.route}/{state.tool}")]
    if not states:
        raise CustomsError(f"no tool {name} has been seen; `customs tools list` shows those that have")
    if len(routes := sorted({state.route for state in states})) > 1:
        raise ConfigError(f"{name} is on the routes {', '.join(routes)}; put the route before it")
    return states


def _report(review: Review, done: str, reason: str) -> None:
    say(done)
    if caution := review.caution(reason):
        warn(printable(caution))


@group()
def tools() -> None:
    """Review tool definitions. A decision reaches every replica within seconds."""
    reuse_patterns()


@tools.command("list")
@format_option
async def list_tools(here: Installation, output_format: str) -> None:
    """List each tool that the gateway has seen, and its state.

    $ customs tools list --format jsonl
    """
    async with reviewing(here.config) as review:
        print_rows(map(asdict, review.tools()), TOOL_COLUMNS, output_format)


@tools.command()
@names_argument
async def diff(here: Installation, names: tuple[str, ...]) -> None:
    """Show a tool's whole definition and how it has changed. With no tool, all that wait for review.

    $ customs tools diff crm get_customer
    """
    async with reviewing(here.config) as review:
        states = _named(review, names) if names else [state for state in review.tools() if state.waiting]
        for state in sorted(distinct(states), key=lambda state: (state.route, state.tool)):
            digests = f"pinned {state.pinned or 'none'}, waiting {state.waiting or 'none'}"
            digests += f", rejected {state.rejected}" * bool(state.rejected)
            click.secho(printable(f"{state.route}/{state.tool} ({state.state}): {digests}"), bold=True)
            for line in review.diff(state):
                click.secho(line, fg={"+": "green", "-": "red"}.get(line[0]))
    if not states:
        warn("No definition waits for review.")


@tools.command()
@names_argument
@digest_option
async def approve(here: Installation, names: tuple[str, ...], digest: str | None) -> None:
    """Give agents the definition that waits for review.

    $ customs tools approve crm get_customer
    """
    await _decide(here, names, digest, approve=True)


@tools.command()
@names_argument
@digest_option
@reason_option
async def reject(here: Installation, names: tuple[str, ...], digest: str | None, reason: str) -> None:
    """Refuse the definition that waits for review. Agents keep the pinned one, if there is one.

    `approve --digest` can still approve it later.

    $ customs tools reject crm get_customer --reason "asks for the user's password"
    """
    await _decide(here, names, digest, approve=False, reason=reason)


async def _decide(
    here: Installation, names: tuple[str, ...], digest: str | None, *, approve: bool, reason: str = ""
) -> None:
    async with reviewing(here.config) as review:
        states = _named(review, names)
        route, tool, waiting = states[0].route, states[0].tool, {it.waiting for it in states if it.waiting}
        if not (waiting or digest):
            raise CustomsError(f"no definition of {tool} waits for review")
        if len(waiting) > 1 and not digest:
            raise ConfigError(f"several definitions wait; choose with --digest: {', '.join(sorted(waiting))}")
        chosen = digest or waiting.pop()
        await review.decide(route, tool, chosen, approve, local_operator(), reason)
        _report(review, f"{'Approved' if approve else 'Rejected'} {route}/{tool} as {chosen}", reason)


@tools.command()
@names_argument
@reason_option
@click.option("--release", is_flag=True, help="End the quarantine instead.")
async def quarantine(here: Installation, names: tuple[str, ...], reason: str, release: bool) -> None:
    """Withhold a tool from every list and call.

    $ customs tools quarantine crm get_customer --reason "returns other tenants' rows"
    $ customs tools quarantine crm get_customer --release
    """
    async with reviewing(here.config) as review:
        route, _, tool = "/".join(names).partition("/")
        if not tool or route not in here.config.routes:  # else it need not have been seen yet
            state = _named(review, names)[0]
            route, tool = state.route, state.tool
        await review.quarantine(route, tool, not release, local_operator(), reason)
        _report(review, f"{'Released' if release else 'Quarantined'} {route}/{tool}", reason)
        if not review.tools(route, tool):
            warn("note: no such tool has been seen yet; check its spelling")


def _routes_by_agent(here: Installation) -> dict[str, list[str]]:
    routes: dict[str, list[str]] = {}
    for name, route in here.config.routes.items():
        for agent in route.agents:
            routes.setdefault(agent, []).append(name)
    return routes


@group()
def agents() -> None:
    """Suspend an agent on every route and replica, without editing the policy."""
    reuse_patterns()


@agents.command("list")
@format_option
async def list_agents(here: Installation, output_format: str) -> None:
    """List the agents, and which are suspended.

    $ customs agents list
    """
    async with reviewing(here.config) as review:
        suspended = review.suspensions()
    named: dict[str, list[str]] = {name: [] for kind, name in suspended if kind == "agent"}
    named |= _routes_by_agent(here)
    rows = (
        {"agent": agent, "routes": routes, **_suspension_row(suspended.get(("agent", agent)))}
        for agent, routes in named.items()
    )
    print_rows(rows, ("agent", "routes", *SUSPENSION_COLUMNS), output_format)


def _suspension_row(suspension: Suspension | None) -> Row:
    row = {"suspended": suspension is not None, "reason": "", "by": "", "time": None}
    return row | asdict(suspension) if suspension else row


@agents.command()
@click.argument("agent")
@reason_option
@resume_option
async def suspend(here: Installation, agent: str, reason: str, resume: bool) -> None:
    """Refuse every call of an agent, and end its open streams.

    $ customs agents suspend support-bot --reason "under investigation"
    $ customs agents suspend support-bot --resume
    """
    async with reviewing(here.config) as review:
        known = {*_routes_by_agent(here), *(name for kind, name in review.suspensions() if kind == "agent")}
        if agent not in Globs.of(known):
            choose("agent", agent, known)
        await review.suspend("agent", agent, not resume, local_operator(), reason)
        _report(review, f"{'Resumed' if resume else 'Suspended'} {agent}", reason)


@group()
def people() -> None:
    """Suspend one person on every route and replica, whichever agent they use."""
    reuse_patterns()


@people.command("list")
@format_option
async def list_people(here: Installation, output_format: str) -> None:
    """List the people who are suspended.

    $ customs people list
    """
    async with reviewing(here.config) as review:
        suspended = review.suspensions().items()
    rows = ({"person": name, **_suspension_row(it)} for (kind, name), it in suspended if kind == "person")
    print_rows(rows, ("person", *SUSPENSION_COLUMNS), output_format)


@people.command("suspend")
@click.argument("person")
@reason_option
@resume_option
async def suspend_person(here: Installation, person: str, reason: str, resume: bool) -> None:
    """Refuse every call made for a person, and end their open streams.

    PERSON is their id or, while the store answers, their display name.

    $ customs people suspend alice --reason "stolen laptop"
    $ customs people suspend alice --resume
    """
    if not person.strip():
        raise click.UsageError("PERSON is empty")
    async with reviewing(here.config) as review:
        found = person if ("person", person) in review.suspensions() else None
        with suppress(StoreUnavailable), open_store(here.config) as store:
            found = found or await AsyncStore(store).ask(known_people.one, person, seconds=LOOKUP_SECONDS)
        person = found or person.strip()
        await review.suspend("person", person, not resume, local_operator(), reason)
        _report(review, f"{'Resumed' if resume else 'Suspended'} {person}", reason)
    if not found:
        warn("note: no call of this person was found; check that this is the id in their token")
