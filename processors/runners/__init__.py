"""What feeds the stages: Faust on Kafka, or a loop over the journals."""

from collections.abc import Collection
from typing import Protocol

from processors.runners.worker import Worker


class Runner(Protocol):
    async def run(self, workers: Collection[Worker]) -> None:
        """Feed the workers until cancelled. An entry is acknowledged only once its stage is done with it."""

    async def drain(self, workers: Collection[Worker]) -> None:
        """Have the stages finish with what the log holds now. `run` may be going on meanwhile."""
