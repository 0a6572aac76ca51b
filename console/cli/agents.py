from pathlib import Path

import click

from console.cli.options import choose, config_option, format_option
from console.cli.tools import run
from console.output import print_rows, printable
from console.services.review import Review, local_operator
from infra.config_file import load_config


def _routes_by_agent(config_path: Path) -> dict[str, list[str]]:
    routes: dict[str, list[str]] = {}
    for name, route in load_config(config_path).routes.items():
        for agent in route.agents:
            routes.setdefault(agent, []).append(name)
    return routes


@click.group("agents")
def command() -> None:
    """Suspend an agent on every route and replica, without editing the policy."""


@command.command("list")
@config_option
@format_option
def list_agents(config_path: Path, output_format: str) -> None:
    """List the agents, and which are suspended.

    \b
    Example:
      customs agents list
    """

    async def work(review: Review) -> None:
        reasons = review.suspensions()
        rows = [
            {
                "agent": agent,
                "routes": routes,
                "suspended": agent in reasons,
                "reason": reasons.get(agent, ""),
            }
            for agent, routes in _routes_by_agent(config_path).items()
        ]
        print_rows(rows, ("agent", "routes", "suspended", "reason"), output_format)

    run(config_path, work)


@command.command()
@config_option
@click.argument("agent")
@click.option("--reason", default="", help="For the record.")
@click.option("--resume", is_flag=True, help="End the suspension instead.")
def suspend(config_path: Path, agent: str, reason: str, resume: bool) -> None:
    """Refuse every call of an agent, and end its open streams.

    \b
    Examples:
      customs agents suspend support-bot --reason "under investigation"
      customs agents suspend support-bot --resume
    """

    async def work(review: Review) -> None:
        choose("agent", agent, {*_routes_by_agent(config_path), *review.suspensions()})
        await review.suspend(agent, not resume, local_operator(), reason)
        click.echo(printable(f"{'Resumed' if resume else 'Suspended'} {agent}"))

    run(config_path, work)
