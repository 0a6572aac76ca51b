import json
import re
import shlex
from pathlib import Path

import click
from pydantic import ValidationError

from console.cli.base import Installation, command
from console.output import warn
from console.services.policy.draft import AGENT, draft, propose_profile, route_name
from console.services.review import local_user
from console.services.survey import Survey, survey
from gateway.identity import development
from gateway.protocol.revisions import MODERN
from gateway.refusal import UpstreamFault
from schemas.config import ROUTE_NAME
from schemas.config.routes import Route
from schemas.errors import ConfigError, CustomsError

EXAMPLE_URL = "http://127.0.0.1:9000/mcp"
TOKEN_HOURS = 8


@command()
@click.argument("upstream_url", required=False)
@click.option("--route", help="The route's name. By default, from the server's own.")
@click.option("--allow", multiple=True, metavar="GLOB", help="Grant these tools too. May be repeated.")
@click.option(
    "--port", type=click.IntRange(1, 65534), default=8080, help="The gateway's; the console gets the next."
)
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
async def init(
    here: Installation,
    upstream_url: str | None,
    route: str | None,
    port: int,
    allow: tuple[str, ...],
    force: bool,
) -> None:
    """Write a commented configuration from a server's catalogue, and print the client's settings.

    Tools that only read are granted. The others are listed as comments.

    $ customs init http://127.0.0.1:9000/mcp
    $ customs init http://127.0.0.1:9000/mcp --route db --allow execute_query
    """
    if here.path.exists() and not force:
        raise ConfigError(f"{here.path} exists; name another file with -c, or replace it with --force")
    if route and not re.fullmatch(ROUTE_NAME, route):
        raise ConfigError("--route: use up to 64 letters, digits, dots, dashes and underscores")
    found = await _survey(upstream_url) if upstream_url else Survey(MODERN, "", [], [], [], [])
    route = route or route_name(found)
    text, tools = draft(upstream_url or EXAMPLE_URL, route, port, found, allow)
    try:
        here.path.parent.mkdir(parents=True, exist_ok=True)
        here.path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{here.path}: {error.strerror}") from None

    url, secret = here.config.resource_uri(route), here.keys.ring("development")[0]
    token = development.mint(secret, url, local_user(), AGENT, TOKEN_HOURS * 3600)
    granted = sum(not tool.withheld for tool in tools)
    up = "customs up" + ("" if here.path == Path("customs.yaml") else f" -c {shlex.quote(str(here.path))}")
    if (profile := propose_profile(found))[0]:
        warn("Consider `profile: {}`, which is in the file as a comment: {}.".format(*profile))
    warn(
        f"Wrote {here.path}, which grants {granted} of {len(found.tools)} tools; uncomment others there.\n"
        f"Start Customs with `{up}`, and give your MCP client these settings.\n"
        f"The token lasts {TOKEN_HOURS} hours; `customs token` mints another.\n"
    )
    server = {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}
    click.echo(json.dumps({"mcpServers": {route: server}}, indent=2))


async def _survey(url: str) -> Survey:
    try:
        return await survey(Route(upstream=url))
    except ValidationError as error:
        raise ConfigError(f"UPSTREAM_URL {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    except UpstreamFault as fault:
        advice = ". Run `customs init` with no URL, then set `upstream` and `credential` in the file"
        raise CustomsError(
            f"{url}: {fault.reason}{advice if fault.rule == 'upstream.credential' else ''}"
        ) from None
