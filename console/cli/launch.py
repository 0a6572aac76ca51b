import asyncio
import hashlib
import os
import re
import shutil
import signal
from pathlib import Path

import aiohttp
import click
from yarl import URL

from console.cli.base import Installation, command
from console.operator import local_operator
from console.services.pattern_cache import reuse_patterns
from gateway.audit.recorder import Recorder
from gateway.identity.secret import Secret
from gateway.inspection.inspector import Inspector
from gateway.reports import launches
from gateway.reports.launches import LaunchReport
from infra.http import proxy_for
from infra.keys import Keys
from infra.log import open_log
from infra.tls import client_context
from schemas.config import Config
from schemas.config.launch import StdioServer
from schemas.errors import CustomsError
from schemas.globs import Globs

TOKEN_VARIABLE = "CUSTOMS_TOKEN"
REPORT_SECONDS = 10

_CLIMBS = re.compile(r"(?:^|[/=:])\.\.(?:/|$)")


@command(context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
def launch(here: Installation, argv: tuple[str, ...]) -> None:
    """Start a stdio server if the launch policy allows it. Its traffic is not inspected.

    The launch is recorded, then this process becomes the server.

    $ customs launch -- /opt/mcp/bin/mcp-server-git --repository /srv/repo
    """
    config, operator = here.config, local_operator()
    found = shutil.which(argv[0])
    program = Path(found).resolve() if found else None
    digest = _digest(program) if program else ""
    servers = config.launch.servers if config.launch else {}
    ours = {name: s for name, s in servers.items() if (here.path.parent / s.command).resolve() == program}
    objections = {
        name: _objection(s, digest, operator.rpartition("@")[0], argv[1:]) for name, s in ours.items()
    }
    allowed = next((name for name, objection in objections.items() if not objection), None)
    if allowed is not None:
        reason = f"allowed by launch.servers.{allowed}"
    elif objections:
        reason = "; ".join(f"{objection} (launch.servers.{name})" for name, objection in objections.items())
    elif not servers:
        reason = "the configuration has no `launch` policy"
    else:
        reason = f"{program} is not the command of any of launch.servers" if program else "no such program"
    report = LaunchReport(
        decision="block" if allowed is None else "pass",
        reason=_text(reason),
        program=_text(str(program or argv[0])),
        sha256=digest,
        arguments=list(map(_text, argv[1:])),
        operator=operator,
    )
    asyncio.run(_record(config, report))
    if allowed is None or program is None:
        raise CustomsError(f"launch refused: {reason}")
    # Its name is the policy's spelling, not the caller's: some programs act on the name they are called by.
    _become(
        program, [str(here.path.absolute().parent / servers[allowed].command), *argv[1:]], servers[allowed]
    )


def _text(argument: str) -> str:
    return os.fsencode(argument).decode(errors="replace")


def _digest(program: Path) -> str:
    try:
        with program.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def _objection(server: StdioServer, digest: str, user: str, arguments: tuple[str, ...]) -> str | None:
    if server.sha256 and server.sha256.lower() != digest:
        return "the program's digest is not the one listed"
    if user not in Globs.of(server.users):
        return f"the user {user} is not listed under `users`"
    if len(arguments) != len(server.args):
        return f"{len(server.args)} arguments are allowed, not {len(arguments)}"
    for number, (argument, glob) in enumerate(zip(arguments, server.args, strict=True), 1):
        # A wildcard neither climbs out of a folder nor stands for an option.
        sly = _CLIMBS.search(argument) or (argument.startswith("-") and not glob.startswith("-"))
        if argument != glob and (sly or argument not in Globs.of([glob])):
            return f"argument {number} does not match {glob}"
    return None


async def _record(config: Config, report: LaunchReport) -> None:
    if not (config.launch and config.launch.gateway):
        reuse_patterns()
        inspector = Inspector(config, Keys(config).ring("fingerprint")[0])
        async with open_log(config) as log:
            await Recorder(config, log).event(
                *report.as_report().masked(inspector, {"person": report.operator}, Secret())
            )
        return
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise CustomsError(f"launch refused: set {TOKEN_VARIABLE} to your token, so that it can be recorded")
    url, tls = config.launch.gateway.rstrip("/") + launches.PATH, config.launch.tls
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(REPORT_SECONDS)) as http,
            http.post(
                url,
                json=report.model_dump(),
                headers={"Authorization": f"Bearer {token}"},
                ssl=client_context(tls) if tls else True,
                allow_redirects=False,
                proxy=proxy_for(URL(url)),
            ) as response,
        ):
            if response.status != 200:
                raise CustomsError(
                    f"launch refused: {url} answered {response.status}: {await response.text()}"
                )
    except (aiohttp.ClientError, TimeoutError):
        raise CustomsError(f"launch refused: it cannot be recorded, because {url} does not answer") from None


def _become(program: Path, argv: list[str], server: StdioServer) -> None:
    passed = Globs.of(server.env)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the server would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, argv, {k: v for k, v in os.environ.items() if k in passed and k != TOKEN_VARIABLE})
    except OSError as error:
        raise CustomsError(f"{program}: {error.strerror}") from None
