"""`customs client`."""

import json
import re
from typing import Any

import click

from console.cli.base import Installation, command
from console.cli.options import token_options
from console.output import warn
from console.parsing import choose
from console.services.onboarding import ENDPOINT

# Where each client keeps its settings.
PLACES = {
    "claude-code": ".mcp.json in the project",
    "claude-desktop": "claude_desktop_config.json. It starts only programs, so this needs Node.js",
    "cursor": "~/.cursor/mcp.json",
    "vscode": ".vscode/mcp.json in the project",
    "codex": "~/.codex/config.toml",
}


@command()
@click.argument("name")
@click.option("--route", help=f"The endpoint or route to use. By default `{ENDPOINT}`, or the only one.")
@token_options
def client(here: Installation, name: str, route: str | None, **holder: Any) -> None:
    """Print the settings for the client NAME: claude-code, claude-desktop, cursor, vscode or codex.

    With `development_tokens` they hold a token. Otherwise the client signs the person in.

    $ customs client claude-code --hours 168
    """
    spelled = re.sub("[^a-z]", "", name.lower())
    if not (known := next((it for it in PLACES if it.replace("-", "") == spelled), None)):
        raise click.UsageError(f"NAME must be one of {', '.join(PLACES)}")
    config, token = here.config, None
    if not route:
        route = ENDPOINT if ENDPOINT in config.endpoints else None
    route = choose("route", route, config.doors if route else config.endpoints or config.routes)
    if config.development_tokens:
        token = here.token(route, **holder)
        warn(f"The token lasts {holder['hours']:g} hours; --hours changes that. Do not commit it.")
    warn(f"Put this in {PLACES[known]}.")
    name = "customs" if route in config.endpoints else route
    click.echo(settings_for(known, name, config.resource_uri(route), token))


def settings_for(client: str, name: str, url: str, token: str | None) -> str:
    """The text that points a client at this URL. With no token, the client signs in by itself."""
    headers = {"headers": {"Authorization": f"Bearer {token}"}} if token else {}
    if client == "codex":
        lines = [f"[mcp_servers.{json.dumps(name)}]", f"url = {json.dumps(url)}"]
        return "\n".join(lines + [f'http_headers = {{ Authorization = "Bearer {token}" }}'] * bool(token))
    server: dict[str, Any] = {**({} if client == "cursor" else {"type": "http"}), "url": url, **headers}
    if client == "claude-desktop":
        server = {"command": "npx", "args": ["-y", "mcp-remote", url]}
        server["args"] += ["--allow-http"] * url.startswith("http:")
        if token:  # in a variable, since some clients split an argument at its space
            server["args"] += ["--header", "Authorization:${CUSTOMS_AUTHORIZATION}"]
            server["env"] = {"CUSTOMS_AUTHORIZATION": f"Bearer {token}"}
    return json.dumps({"servers" if client == "vscode" else "mcpServers": {name: server}}, indent=2)
