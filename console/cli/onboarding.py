"""`customs add`, `customs import` and `customs client`."""

import re
from pathlib import Path

import click
from pydantic import ValidationError

from console.cli.base import Installation, command
from console.output import printable, warn
from console.parsing import choose, usual_agent
from console.services.onboarding.client_files import PLACES, Entry, read_servers, settings_for, workspace_of
from console.services.onboarding.servers import ENDPOINT, Addition, Onboarding
from console.services.review import local_user
from gateway.identity import development
from schemas.config import ROUTE_NAME
from schemas.errors import ConfigError, CustomsError

TOKEN_HOURS = 8

allow_option = click.option(
    "--allow", multiple=True, metavar="GLOB", help="Grant these tools too. May be repeated."
)
profile_option = click.option("--profile", help="The profile for each new route, such as workspace.")
port_option = click.option(
    "--port",
    type=click.IntRange(1, 65534),
    default=8080,
    help="For a new file: the gateway's. The console gets the next.",
)


@command()
@click.argument("route")
@click.argument("server", nargs=-1, required=True, metavar="URL | -- COMMAND...")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="For a command. May be repeated.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="For a URL. May be repeated.")
@allow_option
@profile_option
@port_option
async def add(
    here: Installation,
    route: str,
    server: list[str],
    env: list[str],
    header: list[str],
    allow: list[str],
    profile: str | None,
    port: int,
) -> None:
    """Add a server to the configuration, and to the endpoint `all`. The file's comments stay.

    Tools that only read are granted. The others are listed as comments. Secrets move to files of their own.

    $ customs add crm https://crm.internal/mcp
    $ customs add files --allow 'write_*' -- npx -y @modelcontextprotocol/server-filesystem /srv/docs
    """
    if not re.fullmatch(ROUTE_NAME, route):
        raise ConfigError("ROUTE: use up to 64 letters, digits, dots, dashes and underscores")
    is_url = len(server) == 1 and "://" in server[0]
    if env if is_url else header:
        raise click.UsageError("--env is for a command, and --header for a URL")
    given = {"url": server[0]} if is_url else {"command": server[0], "args": server[1:]}
    entry = Entry.model_validate(given | {"env": _pairs(env, "="), "headers": _pairs(header, ":")})
    onboarding = Onboarding(here.path, Path.cwd(), allow, profile, port)
    if onboarding.has(route):
        raise ConfigError(f"{here.path} already has {route}; choose another name")
    await onboarding.add(additions := [Addition(route, entry)])
    _report(here, additions)


def _pairs(texts: list[str], separator: str) -> dict[str, str]:
    if not all(separator in text for text in texts):
        raise click.UsageError(f"give each as NAME{separator}VALUE")
    return {name.strip(): value.strip() for name, _, value in (it.partition(separator) for it in texts)}


@command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@allow_option
@profile_option
@port_option
async def import_(here: Installation, file: Path, allow: list[str], profile: str | None, port: int) -> None:
    """Add every server in a client's settings, as `add` does. It runs their commands, to list their tools.

    It reads the files of Claude Code, Claude Desktop, Cursor, VS Code and Codex.

    $ customs import ~/.cursor/mcp.json
    """
    servers, additions = read_servers(file), dict[str, Addition]()
    onboarding = Onboarding(here.path, workspace_of(file), allow, profile, port)
    for label, settings in servers.items():
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", label).strip("-_")[:40] or "server"
        name = f"{name}-{len(additions) + 1}" if name in (ENDPOINT, *additions) else name
        try:
            entry = Entry.model_validate(settings)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"])) or "its entry"
            additions[name] = Addition(name, Entry(), failure=f"{where}: {error.errors()[0]['msg']}")
            continue
        if entry.disabled or not entry.enabled or label == "customs" or onboarding.has(name):
            warn(printable(f"Skipped {label}: it is disabled, or in the configuration already."))
        else:
            additions[name] = Addition(name, entry)
    await onboarding.add([it for it in additions.values() if not it.failure])
    _report(here, list(additions.values()))


def _report(here: Installation, additions: list[Addition]) -> None:
    for it in additions:
        click.echo(printable(f"Not added {it.name}: {it.failure}" if it.failure else f"Added {it.name}"))
        for note in () if it.failure else it.notes:
            click.echo(printable(f"  {note}"))
    if failed := sum(bool(it.failure) for it in additions):
        raise CustomsError(f"{failed} of {len(additions)} servers were not added")
    warn(
        f"Review {here.path}, and uncomment further tools. Then run `customs up`, and `customs client NAME`."
    )


@command()
@click.argument("name")
@click.option("--route", help=f"The endpoint or route to use. By default `{ENDPOINT}`, or the only one.")
@click.option("--person", default=local_user, show_default="your user name", help="For a development token.")
@click.option("--agent", help="That token's agent. Needed if the routes name several.")
def client(here: Installation, name: str, route: str | None, person: str, agent: str | None) -> None:
    """Print the settings for the client NAME: claude-code, claude-desktop, cursor, vscode or codex.

    With `development_tokens` they hold a token. Otherwise the client signs the person in.

    $ customs client claude-code > .mcp.json
    """
    spelled = re.sub("[^a-z]", "", name.lower())
    if not (known := next((it for it in PLACES if it.replace("-", "") == spelled), None)):
        raise click.UsageError(f"NAME must be one of {', '.join(PLACES)}")
    config, token = here.config, None
    route = route or (
        ENDPOINT if ENDPOINT in config.endpoints else choose("route", None, config.endpoints or config.routes)
    )
    url = config.resource_uri(choose("route", route, config.doors))
    if config.development_tokens:
        secret, agent = here.keys.ring("development")[0], agent or usual_agent(config, route)
        token = development.mint(secret, url, person, agent, TOKEN_HOURS * 3600)
        warn(f"The token lasts {TOKEN_HOURS} hours; run this again for another.")
    warn(f"Put this in {PLACES[known]}.")
    click.echo(settings_for(known, "customs" if route in config.endpoints else route, url, token))
