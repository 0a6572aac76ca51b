"""The settings files of MCP clients: reading the servers in one."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import json5
from pydantic import AliasChoices, BaseModel, Field

from gateway.protocol.jsontext import get
from infra.config_file import read_text
from schemas.config.routes import Text
from schemas.errors import ConfigError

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
    # VS Code's settings.json has them a level down, and Claude Code's ~/.claude.json under each project.
    holders = [(workspace_of(path), it) for it in (document, get(document, "mcp"))]
    projects = get(document, "projects")
    holders += [(Path(name), it) for name, it in projects.items()] if isinstance(projects, dict) else []
    found: dict[str, Any] = {}
    for workspace, holder in holders:
        for servers in (get(holder, key) for key in ("mcpServers", "servers", "mcp_servers")):
            for name, entry in _resolved(servers, workspace).items() if isinstance(servers, dict) else ():
                if workspace != workspace_of(path) and get(entry, "command"):
                    entry.setdefault("cwd", str(workspace))
                found[name if found.get(name, entry) == entry else f"{name}-{workspace.name}"] = entry
    if not found:
        raise ConfigError(f"{path}: it has no servers under `mcpServers`, `servers` or `mcp_servers`")
    return found


def workspace_of(path: Path) -> Path:
    """The folder in which a client starts the servers of this file."""
    folder = path.parent.resolve()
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
