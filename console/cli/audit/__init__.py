"""`customs audit`."""

from console.cli.audit.erase import erase
from console.cli.audit.prove import checkpoint, export, verify
from console.cli.audit.read import calls, lineage, show
from console.cli.base import group


@group(commands=[calls, show, lineage, verify, export, checkpoint, erase])
def audit() -> None:
    """Read, verify, export and erase the record. These work whether or not the stack is running.

    $ customs audit calls --since 2h --decision block
    $ customs audit lineage --person ada
    $ customs audit verify
    """
