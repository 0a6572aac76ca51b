import asyncio
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from pathlib import Path

import aiohttp
import click
from aiohttp import web
from yarl import URL

from console.cli.options import config_option
from console.demo.agents import World
from console.demo.samples import Samples
from console.output import printable
from console.stack import spare_address, whole_stack
from console.supervisor import Supervisor
from console.web.sessions import invitation
from infra.config_file import load_config
from infra.http import listening
from infra.logs import configure_logging
from schemas.config import Config
from schemas.errors import CustomsError

START_SECONDS = 60

_REPORTS = {
    "The audit trail": ("audit", "calls"),
    "Its proof": ("audit", "verify"),
    "The model decisions behind alice's calls": ("audit", "lineage", "--person", "alice"),
}


@click.command("demo")
@config_option
@click.option("--once", is_flag=True, help="Exit after the audit trail has been verified.")
@click.option(
    "--attach", is_flag=True, help="Only serve the samples and send traffic, for a stack that -c runs."
)
def command(config_path: Path, once: bool, attach: bool) -> None:
    """See Customs at work: the real stack, a sample issuer, sample servers and scripted agents.

    It needs no configuration, and leaves nothing behind.

    \b
    Example:
      customs demo
    """
    configure_logging(quiet=True)
    if attach:
        asyncio.run(_attach(load_config(config_path), once))
        return
    with tempfile.TemporaryDirectory(prefix="customs-demo-") as folder:
        text, path = files("console.demo").joinpath("customs.yaml").read_text(), Path(folder, "customs.yaml")
        for port in (8080, 8081, 9000):
            text = text.replace(f"127.0.0.1:{port}", spare_address())
        path.write_text(text)
        asyncio.run(_run(path, load_config(path), once))


@asynccontextmanager
async def _world(config: Config) -> AsyncIterator[World]:
    if not config.issuers:
        raise CustomsError("the demo serves its samples at the first issuer's address, and there is none")
    samples, url = Samples(config.issuers[0].issuer), URL(config.issuers[0].issuer)
    runner = web.AppRunner(samples.app, access_log=None)
    async with listening(runner, f"{url.host}:{url.port}"), aiohttp.ClientSession() as http:
        yield World(config, samples, http)


async def _run(path: Path, config: Config, once: bool) -> None:
    supervisor = Supervisor()

    async def show() -> None:
        await _tell(world)
        for title, arguments in _REPORTS.items():
            click.secho(f"\n{title}: customs {' '.join(arguments)}", bold=True)
            await _report(path, arguments)
        if not once:
            _suggest(path, config)
            await world.keep_busy()

    async with _world(config) as world, whole_stack(path, config, supervisor):
        await supervisor.run(show())


async def _attach(config: Config, once: bool) -> None:
    async def show() -> None:
        await _tell(world)
        if not once:
            await world.keep_busy()

    async with _world(config) as world:
        await Supervisor().run(show())


async def _tell(world: World) -> None:
    deadline = asyncio.get_running_loop().time() + START_SECONDS
    while not await _answers(world):
        if asyncio.get_running_loop().time() > deadline:
            raise CustomsError(f"the gateway at {world.config.base_url} did not start in {START_SECONDS} s")
        await asyncio.sleep(0.1)
    async for title, answer in world.story():
        click.echo(f"{click.style(title, bold=True)}\n  {printable(answer)}")


async def _answers(world: World) -> bool:
    with suppress(aiohttp.ClientError):
        async with world.http.options(world.config.base_url):
            return True
    return False


async def _report(path: Path, arguments: tuple[str, ...]) -> None:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "console", *arguments, "-c", path
    )
    if await process.wait():
        raise CustomsError(f"customs {' '.join(arguments)} failed")


def _suggest(path: Path, config: Config) -> None:
    customs, option = shlex.quote(sys.argv[0]), f"-c {shlex.quote(str(path))}"
    click.secho("\nThe agents keep working until you press Ctrl-C. Try, in another terminal:", bold=True)
    for words in ("alerts --follow", "tools diff", "audit lineage --value t.okafor@example.org"):
        click.echo(f"  {customs} {words} {option}")
    click.echo(f"Edit {path}, and the gateway reloads it.")
    click.secho(f"\n{invitation(config)}", bold=True)
