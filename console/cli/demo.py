import asyncio
import shlex
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import click

from console.cli.base import Installation, command
from console.demo.agents import World, open_world
from console.output import printable
from console.stack import spare_address, whole_stack
from console.supervisor import CUSTOMS, Supervisor
from infra.config_file import load_config
from infra.logs import configure_logging
from schemas.errors import CustomsError

_REPORTS = {
    "The audit trail": "audit calls",
    "Its proof": "audit verify",
    "The model decisions behind alice's calls": "audit lineage --person alice",
}


@command()
@click.option("--once", is_flag=True, help="Exit after the audit trail has been verified.")
@click.option(
    "--attach", is_flag=True, help="Only serve the samples and send traffic, for a stack that -c runs."
)
async def demo(here: Installation, once: bool, attach: bool) -> None:
    """See Customs at work: the real stack, a sample issuer, sample servers and scripted agents.

    It needs no configuration, and leaves nothing behind.

    $ customs demo
    """
    configure_logging(quiet=True)
    supervisor = Supervisor()
    if attach:
        async with open_world(here.config) as world:
            await supervisor.wait(_show(world, once))
        return
    with tempfile.TemporaryDirectory(prefix="customs-demo-") as folder:
        text, path = files("console.demo").joinpath("customs.yaml").read_text(), Path(folder, "customs.yaml")
        for port in (8080, 8081, 9000):
            text = text.replace(f"127.0.0.1:{port}", spare_address())
        path.write_text(text)
        config = load_config(path)
        async with open_world(config) as world, whole_stack(path, config, supervisor) as invitation:
            await supervisor.wait(_show(world, once, path, invitation))


async def _show(world: World, once: bool, path: Path | None = None, invitation: str = "") -> None:
    """Tells the story. With the `path` of a stack of the demo's own, it prints the record too."""
    await world.wait_for_gateway()
    async for title, answer in world.story():
        click.echo(f"{click.style(title, bold=True)}\n  {printable(answer)}")
    for title, words in _REPORTS.items() if path else ():
        click.secho(f"\n{title}: customs {words}", bold=True)
        process = await asyncio.create_subprocess_exec(*CUSTOMS, *words.split(), "-c", str(path))
        if await process.wait():
            raise CustomsError(f"customs {words} failed")
    if once:
        return
    if path:
        click.secho("\nThe agents keep working until you press Ctrl-C. Try, in another terminal:", bold=True)
        for words in ("alerts --follow", "tools diff", "audit lineage --value t.okafor@example.org"):
            click.echo(f"  {shlex.quote(sys.argv[0])} {words} -c {shlex.quote(str(path))}")
        click.echo(f"Edit {path}, and the gateway reloads it.")
        click.secho(f"\n{invitation}", bold=True)
    await world.keep_busy()
