import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path

import click

from console.cli.options import config_option, format_option
from console.output import print_rows, printable
from console.services.review import Review, ToolState, local_operator, reviewing
from infra.config_file import load_config
from schemas.errors import ConfigError, CustomsError

COLUMNS = ("route", "tool", "state", "pinned", "waiting", "time", "person")

names_argument = click.argument("names", nargs=-1, metavar="[ROUTE] TOOL")


def run(config_path: Path, work: Callable[[Review], Awaitable[None]]) -> None:
    async def main() -> None:
        async with reviewing(load_config(config_path)) as review:
            await work(review)

    asyncio.run(main())


def _named(review: Review, names: tuple[str, ...]) -> list[ToolState]:
    """A tool is named as `ROUTE TOOL`, as `ROUTE/TOOL` or, if only one route has it, as `TOOL`."""
    if not names:
        raise ConfigError("name a tool; `customs tools list` shows them")
    name = "/".join(names)
    states = [state for state in review.tools() if name in (state.tool, f"{state.route}/{state.tool}")]
    if not states:
        raise CustomsError(f"no tool {name} has been seen; `customs tools list` shows those that have")
    if len(routes := sorted({state.route for state in states})) > 1:
        raise ConfigError(f"{name} is on the routes {', '.join(routes)}; put the route before it")
    return states


@click.group("tools")
def command() -> None:
    """Review tool definitions. A decision reaches every replica within seconds."""


@command.command("list")
@config_option
@format_option
def list_tools(config_path: Path, output_format: str) -> None:
    """List each tool that the gateway has seen, and its state.

    \b
    Example:
      customs tools list --format jsonl
    """

    async def work(review: Review) -> None:
        print_rows(map(asdict, review.tools()), COLUMNS, output_format)

    run(config_path, work)


@command.command()
@config_option
@names_argument
def diff(config_path: Path, names: tuple[str, ...]) -> None:
    """Show a tool's whole definition and how it has changed. With no tool, all that wait for review.

    \b
    Example:
      customs tools diff crm get_customer
    """

    async def work(review: Review) -> None:
        states = _named(review, names) if names else [state for state in review.tools() if state.waiting]
        for state in {
            (state.route, state.tool, state.pinned, state.waiting): state for state in states
        }.values():
            digests = f"pinned {state.pinned or 'none'}, waiting {state.waiting or 'none'}"
            click.secho(printable(f"{state.route}/{state.tool} ({state.state}): {digests}"), bold=True)
            for line in review.diff(state):
                click.secho(line, fg={"+": "green", "-": "red"}.get(line[0]))
        if not states:
            click.echo("No definition waits for review.", err=True)

    run(config_path, work)


@command.command()
@config_option
@names_argument
@click.option("--digest", help="The definition that you reviewed, in case the server has changed it since.")
def approve(config_path: Path, names: tuple[str, ...], digest: str | None) -> None:
    """Give agents the definition that waits for review.

    \b
    Example:
      customs tools approve crm get_customer
    """

    async def work(review: Review) -> None:
        states = _named(review, names)
        waiting = {state.waiting for state in states if state.waiting}
        if not waiting:
            raise CustomsError(f"no definition of {states[0].tool} waits for review")
        if len(waiting) > 1 and not digest:
            raise ConfigError(f"several definitions wait; choose with --digest: {', '.join(sorted(waiting))}")
        chosen = digest or waiting.pop()
        await review.approve(states[0].route, states[0].tool, chosen, local_operator())
        click.echo(printable(f"Approved {states[0].route}/{states[0].tool} as {chosen}"))

    run(config_path, work)


@command.command()
@config_option
@names_argument
@click.option("--reason", default="", help="For the record.")
@click.option("--release", is_flag=True, help="End the quarantine instead.")
def quarantine(config_path: Path, names: tuple[str, ...], reason: str, release: bool) -> None:
    """Withhold a tool from every list and call.

    \b
    Examples:
      customs tools quarantine crm get_customer --reason "returns other tenants' rows"
      customs tools quarantine crm get_customer --release
    """

    async def work(review: Review) -> None:
        route, _, tool = "/".join(names).partition("/")
        if not tool or route not in load_config(config_path).routes:  # else it need not have been seen yet
            state = _named(review, names)[0]
            route, tool = state.route, state.tool
        await review.quarantine(route, tool, not release, local_operator(), reason)
        click.echo(printable(f"{'Released' if release else 'Quarantined'} {route}/{tool}"))
        if not any((state.route, state.tool) == (route, tool) for state in review.tools()):
            click.echo("note: no such tool has been seen yet; check its spelling", err=True)

    run(config_path, work)
