"""`customs audit`."""

import click

from console.cli.audit.calls import calls, show
from console.cli.audit.erase import erase
from console.cli.audit.export import checkpoint, export
from console.cli.audit.lineage import lineage
from console.cli.audit.verify import verify


@click.group("audit", commands=[calls, show, lineage, verify, export, checkpoint, erase])
def command() -> None:
    """Read, verify, export and erase the record. These work whether or not the stack is running.

    \b
    Examples:
      customs audit calls --since 2h --decision block
      customs audit lineage --person ada
      customs audit verify
    """
