"""Adds servers to the configuration: asks each what it offers, drafts its route, and edits the file."""

import asyncio
import base64
import codecs
import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import SequenceNode
from yarl import URL

from console.services.onboarding import ENDPOINT, yaml_text
from console.services.onboarding.client_files import Entry
from console.services.onboarding.secrets import Secrets
from console.services.pattern_cache import reuse_patterns
from console.services.policy.draft import draft_route, new_file
from console.services.survey import Survey, survey
from detectors import Scanner
from gateway.refusal import UpstreamFault
from infra.config_file import load_config, load_policy, read_text
from schemas.config import Config
from schemas.errors import ConfigError, CustomsError

SURVEY_SECONDS = 120  # npx and uvx may first have to download the server
SURVEYS_AT_ONCE = 4

_USUAL_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_OUR_HEADERS = re.compile(r"(?i)accept|content-type|mcp-protocol-version")
_NEW_ENDPOINT = f"""{ENDPOINT}:  # one URL and one sign-in for these routes; their tools are <route>_<tool>
  routes: %s
  legacy: true  # most installed clients speak a revision from before 2026-07-28
"""


@dataclass
class Addition:
    """One server on its way into the configuration."""

    name: str
    entry: Entry
    notes: list[str] = field(default_factory=list)
    failure: str = ""


class Onboarding:
    def __init__(
        self, path: Path, workspace: Path, allow: Sequence[str], profile: str | None, port: int
    ) -> None:
        """Relative paths in commands start at `workspace`. `port` is for a file that does not exist yet."""
        reuse_patterns()
        self._path, self._workspace, self._scanner = path, workspace, Scanner()
        self._allow, self._profile = allow, profile
        path.absolute().parent.mkdir(parents=True, exist_ok=True)
        self._text = read_text(path) if path.exists() else new_file(port)
        if path.exists() and self._text.strip():
            load_policy(path)  # so that a mistake in it is not blamed on a server
        self._surveys = asyncio.Semaphore(SURVEYS_AT_ONCE)

    def has(self, name: str) -> bool:
        return any(yaml_text.find(self._text, section, name) for section in ("routes", "endpoints"))

    async def add(self, additions: Sequence[Addition]) -> None:
        """Writes the file. A server that cannot be added gets a `failure`, and spoils no other."""
        drafts, before = await asyncio.gather(*map(self._drafted, additions)), self._text
        for addition, (route, secrets) in zip(additions, drafts, strict=True):
            try:
                if not addition.failure:
                    self._insert(addition, route)
            except ConfigError as error:
                addition.failure = str(error)
            for path in secrets.files if addition.failure else ():
                path.unlink(missing_ok=True)
        if self._text != before:
            self._write()

    async def _drafted(self, addition: Addition) -> tuple[str, Secrets]:
        folder = self._path.absolute().parent
        secrets = Secrets(folder / ".customs" / "secrets" / addition.name, folder, self._scanner)
        try:
            settings = self._settings(addition, secrets)
            secrets.save()
            found = await self._survey(addition, settings)
        except (CustomsError, ValueError, OSError) as error:
            addition.failure = str(error)
            return "", secrets
        text, notes = draft_route(addition.name, settings, found, self._allow, self._profile)
        addition.notes = [*notes, *addition.notes]
        addition.notes += [f"a secret is now in {os.path.relpath(path)}" for path in secrets.files]
        return text, secrets

    def _settings(self, addition: Addition, secrets: Secrets) -> dict[str, Any]:
        """The keys of the route that say how to reach its server."""
        entry = addition.entry
        if bool(entry.url) == bool(entry.command):
            raise ConfigError("it must have either a `url` or a `command`")
        if entry.env_file:
            addition.notes.append(f"{entry.env_file} is not read; name its variables under `env`")
        if entry.command:
            return {"upstream": self._program(entry, secrets)}
        headers = entry.headers | {name: f"${{{it}}}" for name, it in entry.env_http_headers.items()}
        if entry.bearer_token_env_var:
            headers["Authorization"] = f"Bearer ${{{entry.bearer_token_env_var}}}"
        url = entry.url
        if "${" not in url and (parts := URL(url)).user:
            login = base64.b64encode(f"{parts.user}:{parts.password or ''}".encode()).decode()
            url, headers["Authorization"] = str(parts.with_user(None)), f"Basic {login}"
        hidden = {
            name: secrets.hidden(name, it) for name, it in headers.items() if not _OUR_HEADERS.fullmatch(name)
        }
        settings: dict[str, Any] = {"upstream": secrets.hidden("url", url)}
        for name in [name for name in hidden if name.lower() == "authorization"]:
            settings["credential"] = {"type": "static", "value": hidden.pop(name)}
        return settings | ({"headers": hidden} if hidden else {})

    def _program(self, entry: Entry, secrets: Secrets) -> dict[str, Any]:
        cwd, given = self._workspace / Path(entry.cwd).expanduser(), Path(entry.command).expanduser()
        wanted = str(cwd / given) if os.sep in entry.command else entry.command
        if not (program := wanted if "${" in wanted else shutil.which(wanted, path=entry.env.get("PATH"))):
            raise ConfigError(f"there is no program {entry.command}")
        arguments, option = [], ""
        for argument in entry.args:
            is_option = argument.startswith("-") and "=" not in argument
            arguments.append(secrets.hidden("" if is_option else option, argument))
            option = argument if is_option else ""
        env = {name: secrets.hidden(name, value) for name, value in entry.env.items()}
        env |= {name: f"${{{name}}}" for name in entry.env_vars}
        # A child gets a minimal PATH, on which a script may not find an interpreter from a version manager.
        folders = [str(Path(it).parent) for it in (program, shutil.which("node")) if it]
        if unusual := [it for it in folders if it not in _USUAL_PATH and "${" not in it]:
            env.setdefault("PATH", os.pathsep.join(dict.fromkeys([*unusual, *_USUAL_PATH])))
        is_relative = entry.cwd or any(it[:1] not in "/" and os.path.exists(cwd / it) for it in entry.args)  # noqa: PTH110
        more = {"env": env, "cwd": str(cwd) if is_relative else ""}
        return {"command": [program, *arguments], **{key: value for key, value in more.items() if value}}

    async def _survey(self, addition: Addition, settings: dict[str, Any]) -> Survey:
        """What the server offers. One that cannot be asked yet is added with no tools granted."""
        later = "so no tool is granted yet. `customs doctor` tries again"
        if unset := sorted({*re.findall(r"\$\{(\w+)\}", json.dumps(settings))} - {*os.environ}):
            addition.notes.append(f"set {', '.join(unset)} before `customs up`. It was not asked, {later}")
            return Survey()
        route = self._loaded(json.dumps({"routes": {addition.name: settings}}, ensure_ascii=False)).routes[
            addition.name
        ]
        try:
            async with self._surveys, asyncio.timeout(SURVEY_SECONDS):
                return await survey(route)
        except TimeoutError:
            addition.notes.append(f"it did not answer in {SURVEY_SECONDS} s, {later}")
        except UpstreamFault as fault:
            if fault.rule == "upstream.credential" and settings.keys() == {"upstream"}:
                settings["credential"] = {"type": "connect"}
                addition.notes.append("it needs a sign-in, so each person connects their own account")
            else:
                addition.notes.append(f"{fault.reason}, {later}")
        return Survey()

    def _insert(self, addition: Addition, route: str) -> None:
        text = yaml_text.with_entry(self._text, "routes", route)
        config = self._loaded(text)
        if isinstance(members := yaml_text.find(text, "endpoints", ENDPOINT, "routes"), SequenceNode):
            gathered = yaml_text.with_item(text, members, addition.name)
        else:  # it serves older clients, so a route that refuses them stays out
            names = [name for name, it in config.routes.items() if it.legacy]
            gathered = yaml_text.with_entry(text, "endpoints", _NEW_ENDPOINT % json.dumps(names))
        try:
            self._loaded(gathered)
            self._text = gathered
        except ConfigError as error:
            self._text = text
            addition.notes.append(f"it is not in the endpoint `{ENDPOINT}`: {error}")

    def _loaded(self, text: str) -> Config:
        """The text as a configuration, as if it were the file. Its variables need not be set yet."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self._path.absolute().parent) as file:
            file.write(text)
            file.flush()
            try:
                return load_config(Path(file.name))
            except ConfigError as error:
                if "the environment variable" in str(error):
                    with suppress(ConfigError):
                        return load_policy(Path(file.name))
                raise ConfigError(re.sub(rf"{re.escape(file.name)}(:\d+)?: ", "", str(error))) from None

    def _write(self) -> None:
        """Replaces the file at once, since a running gateway follows it, and keeps its line ends and mode."""
        path = self._path.resolve()
        old = path.read_bytes() if path.exists() else b""
        new = path.with_name(f".{path.name}.new")
        encoding = "utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8"
        new.write_text(self._text, encoding, newline="\r\n" if b"\r\n" in old else "\n")
        if old:
            shutil.copymode(path, new)
        new.replace(path)
