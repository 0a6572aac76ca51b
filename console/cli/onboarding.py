"""`customs init`, `customs add` and `customs import`."""

import re
import shlex
from pathlib import Path
from typing import Any

import click

from console.cli.base import Installation, command
from console.cli.client import settings_for
from console.cli.options import FILE, TOKEN_HOURS, Parsed, pairs, together
from console.operator import local_user
from console.output import printable, say, warn
from console.parsing import validated
from console.services.onboarding import ENDPOINT
from console.services.onboarding.client_files import Entry, read_servers, workspace_of
from console.services.onboarding.servers import Addition, Onboarding
from console.services.policy.draft import AGENT, draft_route, new_file, route_name
from console.services.survey import Survey, survey
from gateway.refusal import UpstreamFault
from schemas.config import ROUTE_NAME
from schemas.config.routes import Route
from schemas.errors import ConfigError, CustomsError

EXAMPLE_URL = "http://127.0.0.1:9000/mcp"


def _route_name(text: str) -> str:
    if not re.fullmatch(ROUTE_NAME, text):
        raise ValueError("use up to 64 letters, digits, dots, dashes and underscores")
    return text


ROUTE = Parsed("text", _route_name)

drafting_options = together(
    click.option("--allow", multiple=True, metavar="GLOB", help="Grant these tools too. May be repeated."),
    click.option("--profile", help="The profile for each new route, such as workspace."),
    click.option(
        "--port",
        type=click.IntRange(1, 65534),
        default=8080,
        help="For a new file: the gateway's. The console gets the next.",
    ),
)


@command()
@click.argument("upstream_url", required=False)
@click.option("--route", type=ROUTE, help="The route's name. By default, from the server's own.")
@drafting_options
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
async def init(
    here: Installation, upstream_url: str | None, route: str | None, port: int, force: bool, **choices: Any
) -> None:
    """Write a commented configuration from a server's catalogue, and print the client's settings.

    Tools that only read are granted. The others are listed as comments.

    $ customs init http://127.0.0.1:9000/mcp
    $ customs init http://127.0.0.1:9000/mcp --route db --allow execute_query
    """
    if here.path.exists() and not force:
        raise ConfigError(f"{here.path} exists; name another file with -c, or replace it with --force")
    try:
        found = await survey(validated(Route, {"upstream": upstream_url})) if upstream_url else Survey()
    except UpstreamFault as fault:
        advice = ". `customs add` can give it a credential" * (fault.rule == "upstream.credential")
        raise CustomsError(f"{upstream_url}: {fault.reason}{advice}") from None
    route = route or route_name(found)
    text, notes = draft_route(route, {"upstream": upstream_url or EXAMPLE_URL}, found, **choices)
    try:
        here.path.parent.mkdir(parents=True, exist_ok=True)
        here.path.write_text(f"{new_file(port)}\nroutes:\n{text}", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{here.path}: {error.strerror}") from None

    token = here.token(route, local_user(), AGENT, TOKEN_HOURS)
    warn(
        f"Wrote {here.path}, which {'; '.join(notes)}. Uncomment other tools there.\n"
        f"Start Customs with `{_typed(here, 'up')}`, and give your MCP client these settings.\n"
        f"The token lasts {TOKEN_HOURS} hours; `customs token` mints another.\n"
    )
    click.echo(settings_for("claude-code", route, here.config.resource_uri(route), token))


def _typed(here: Installation, words: str) -> str:
    """A command as the user must type it to reach this configuration."""
    return f"customs {words}" + f" -c {shlex.quote(str(here.path))}" * (here.path != Path("customs.yaml"))


@command()
@click.argument("route", type=ROUTE)
@click.argument("server", nargs=-1, required=True, metavar="URL | -- COMMAND...")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="For a command. May be repeated.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="For a URL. May be repeated.")
@drafting_options
async def add(
    here: Installation, route: str, server: list[str], env: list[str], header: list[str], **choices: Any
) -> None:
    """Add a server to the configuration, and to the endpoint `all`. The file's comments stay.

    Tools that only read are granted. The others are listed as comments. Secrets move to files of their own.

    $ customs add crm https://crm.internal/mcp
    $ customs add files --allow 'write_*' -- npx -y @modelcontextprotocol/server-filesystem /srv/docs
    """
    is_url = len(server) == 1 and "://" in server[0]
    if env if is_url else header:
        raise click.UsageError("--env is for a command, and --header for a URL")
    given = {"url": server[0]} if is_url else {"command": server[0], "args": server[1:]}
    entry = Entry.model_validate(given | {"env": pairs(env, "="), "headers": pairs(header, ":")})
    onboarding = Onboarding(here.path, Path.cwd(), **choices)
    if onboarding.has(route):
        raise ConfigError(f"{here.path} already has {route}; choose another name")
    await onboarding.add(additions := [Addition(route, entry)])
    _report(here, additions)


@command("import")
@click.argument("file", type=FILE)
@drafting_options
async def import_(here: Installation, file: Path, **choices: Any) -> None:
    """Add every server in a client's settings, as `add` does. It runs their commands, to list their tools.

    It reads the files of Claude Code, Claude Desktop, Cursor, VS Code and Codex.

    $ customs import ~/.cursor/mcp.json
    """
    servers, additions = read_servers(file), dict[str, Addition]()
    onboarding = Onboarding(here.path, workspace_of(file), **choices)
    for label, settings in servers.items():
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", label).strip("-_")[:40] or "server"
        name = f"{name}-{len(additions) + 1}" if name in (ENDPOINT, *additions) else name
        try:
            entry = validated(Entry, settings)
        except ConfigError as error:
            additions[name] = Addition(name, Entry(), failure=str(error))
            continue
        if entry.disabled or not entry.enabled or label == "customs" or onboarding.has(name):
            warn(printable(f"Skipped {label}: it is disabled, or in the configuration already."))
        else:
            additions[name] = Addition(name, entry)
    await onboarding.add([it for it in additions.values() if not it.failure])
    _report(here, list(additions.values()))


def _report(here: Installation, additions: list[Addition]) -> None:
    for it in additions:
        say(f"Not added {it.name}: {it.failure}" if it.failure else f"Added {it.name}")
        for note in () if it.failure else it.notes:
            say(f"  {note}")
    if failed := sum(bool(it.failure) for it in additions):
        raise CustomsError(f"{failed} of {len(additions)} servers were not added")
    then = f"Then run `{_typed(here, 'client NAME')}` and `{_typed(here, 'up')}`."
    warn(f"Review {here.path}, and uncomment further tools. {then}")
