"""The settings files of MCP clients: reading the servers in one, and writing an entry for Customs."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import json5
from pydantic import AliasChoices, BaseModel, Field

from infra.config_file import read_text
from schemas.config.routes import Text
from schemas.errors import ConfigError

# Where each client keeps its settings.
PLACES = {
    "claude-code": ".mcp.json in the project",
    "claude-desktop": "claude_desktop_config.json. It starts only programs, so this needs Node.js",
    "cursor": "~/.cursor/mcp.json",
    "vscode": ".vscode/mcp.json in the project",
    "codex": "~/.codex/config.toml",
}

_VARIABLE = re.compile(r"\$\{(env:|input:)?([^}:]+)(?::-([^}]*))?\}")


class Entry(BaseModel):
    """One server, under the names that any of the clients use. Other keys are the client's own business."""

    command: str = ""
    args: list[Text] = []
    env: dict[str, Text] = {}
    cwd: str = ""
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, Text] = Field({}, validation_alias=AliasChoices("headers", "http_headers"))
    env_file: str = Field("", validation_alias="envFile")
    disabled: bool = False
    # Codex's own.
    enabled: bool = True
    env_vars: list[str] = []
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str = ""


def read_servers(path: Path) -> dict[str, Any]:
    """Each server's entry by name, with the client's variables as those of the configuration."""
    try:
        document: Any = (tomllib if path.suffix.lower() == ".toml" else json5).loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: cannot be read: {error}") from None
    # VS Code's settings.json has them a level down.
    holders: Any = (document, document.get("mcp")) if isinstance(document, dict) else ()
    for holder in holders:
        for key in ("mcpServers", "servers", "mcp_servers") if isinstance(holder, dict) else ():
            if isinstance(servers := holder.get(key), dict) and servers:
                return dict(_resolved(servers, workspace_of(path)))
    raise ConfigError(f"{path}: it has no servers under `mcpServers`, `servers` or `mcp_servers`")


def workspace_of(path: Path) -> Path:
    """The folder in which a client starts the servers of this file."""
    folder = path.absolute().parent
    return folder.parent if folder.name in (".vscode", ".cursor", ".codex") else folder


def _resolved(value: Any, workspace: Path) -> Any:
    known = {"workspaceFolder": workspace, "workspaceFolderBasename": workspace.name, "userHome": Path.home()}
    known |= {"pathSeparator": os.sep, "/": os.sep}

    def variable(match: re.Match[str]) -> str:
        source, name, default = match.groups()
        if not source and name in known:
            return str(known[name])
        name = re.sub(r"\W", "_", name).upper() if source == "input:" else name
        return default if default is not None and name not in os.environ else f"${{{name}}}"

    if isinstance(value, dict):
        return {key: _resolved(inner, workspace) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_resolved(inner, workspace) for inner in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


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
