"""An operator's way into the state that the gateways share."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import cache

from gateway.audit.recorder import Recorder
from gateway.connections.records import Connections
from gateway.inspection.sealing import Sealer
from gateway.shared import Shared
from infra.keys import Keys
from infra.log import open_log
from infra.state import State
from schemas.config import Config


@asynccontextmanager
async def sharing(config: Config) -> AsyncIterator[Shared]:
    async with aclosing(State(config)) as state:
        yield Shared(state, cache(lambda: Sealer(Keys(config).ring("seal"))), time)


@asynccontextmanager
async def changing(config: Config) -> AsyncIterator[tuple[Config, Shared, Recorder]]:
    """What a change needs: the state, and the log in which it is recorded first."""
    async with sharing(config) as shared, open_log(config) as log:
        yield config, shared, Recorder(config, log)


async def erase_person(config: Config, person: str, by: str) -> int:
    """Revokes a person's connections, and forgets all else about them. Says how many connections that was."""
    async with changing(config) as parts:
        connections = Connections(*parts)
        for connection in (found := await connections.all(person)):
            await connections.revoke(connection, by, "the person was erased")
        await connections.shared.erase(person)
    return len(found)
