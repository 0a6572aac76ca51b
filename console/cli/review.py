"""`customs tools` and `customs agents`: an operator's decisions about what may run."""

from dataclasses import asdict

import click

from console.cli.base import Installation, group
from console.cli.options import format_option
from console.output import print_rows, printable, warn
from console.parsing import choose
from console.services.review import Review, ToolState, distinct, local_operator, reviewing
from schemas.errors import ConfigError, CustomsError

TOOL_COLUMNS = ("route", "tool", "state", "pinned", "waiting", "time", "person")

names_argument = click.argument("names", nargs=-1, metavar="[ROUTE] TOOL")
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


@group()
def tools() -> None:
    """Review tool definitions. A decision reaches every replica within seconds."""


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
            click.secho(printable(f"{state.route}/{state.tool} ({state.state}): {digests}"), bold=True)
            for line in review.diff(state):
                click.secho(line, fg={"+": "green", "-": "red"}.get(line[0]))
    if not states:
        warn("No definition waits for review.")


@tools.command()
@names_argument
@click.option("--digest", help="The definition that you reviewed, in case the server has changed it since.")
async def approve(here: Installation, names: tuple[str, ...], digest: str | None) -> None:
    """Give agents the definition that waits for review.

    $ customs tools approve crm get_customer
    """
    async with reviewing(here.config) as review:
        states = _named(review, names)
        waiting = {state.waiting for state in states if state.waiting}
        if not waiting:
            raise CustomsError(f"no definition of {states[0].tool} waits for review")
        if len(waiting) > 1 and not digest:
            raise ConfigError(f"several definitions wait; choose with --digest: {', '.join(sorted(waiting))}")
        chosen = digest or waiting.pop()
        await review.approve(states[0].route, states[0].tool, chosen, local_operator())
    click.echo(printable(f"Approved {states[0].route}/{states[0].tool} as {chosen}"))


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
        click.echo(printable(f"{'Released' if release else 'Quarantined'} {route}/{tool}"))
        if not review.tool(route, tool):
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


@agents.command("list")
@format_option
async def list_agents(here: Installation, output_format: str) -> None:
    """List the agents, and which are suspended.

    $ customs agents list
    """
    async with reviewing(here.config) as review:
        reasons = review.suspensions()
    rows = (
        {"agent": agent, "routes": routes, "suspended": agent in reasons, "reason": reasons.get(agent, "")}
        for agent, routes in _routes_by_agent(here).items()
    )
    print_rows(rows, ("agent", "routes", "suspended", "reason"), output_format)


@agents.command()
@click.argument("agent")
@reason_option
@click.option("--resume", is_flag=True, help="End the suspension instead.")
async def suspend(here: Installation, agent: str, reason: str, resume: bool) -> None:
    """Refuse every call of an agent, and end its open streams.

    $ customs agents suspend support-bot --reason "under investigation"
    $ customs agents suspend support-bot --resume
    """
    async with reviewing(here.config) as review:
        choose("agent", agent, {*_routes_by_agent(here), *review.suspensions()})
        await review.suspend(agent, not resume, local_operator(), reason)
    click.echo(printable(f"{'Resumed' if resume else 'Suspended'} {agent}"))
