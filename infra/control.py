"""The control state: for each subject, the authentic and durable message with the highest version.

It is a cache of the control topic. A copy on disk, to which each change appends a line, carries it through a
restart during an outage, and from one process to the others on this machine while Kafka is away.
"""

import asyncio
import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Final, Self

from infra.files import private_folder
from infra.keys import Keys
from infra.tasks import pause
from schemas.config import Config
from schemas.control import Control, Subject, SubjectKind
from schemas.errors import CustomsError
from schemas.log import Log, Topic

CATCH_UP_SECONDS: Final = 3
SYNC_SECONDS: Final = 0.5
RETRY_SECONDS: Final = 1
# A consumer cannot always tell that its topic was recreated, so it starts again from time to time.
REREAD_SECONDS: Final = 600


class ControlState:
    def __init__(self, config: Config, keys: Keys, log: Log) -> None:
        self.generation = 0  # rises with each change
        self._keys, self._log = keys, log
        self._path = config.data_dir / "control" / "state.jsonl"
        self._state: dict[Subject, Control] = {}
        self._learnt: set[int] = set()  # hashes of the authentic values, which need no second look
        self._unsaved: set[bytes] = set()
        self._read_to = 0  # in the file

    async def __aenter__(self) -> Self:
        self._keys.ring("control")  # a damaged ring is reported now
        await self._sync()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._keep_synced())]
        with suppress(TimeoutError, CustomsError):
            await asyncio.wait_for(self._read(follow=False), CATCH_UP_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._sync()

    def get(self, subject: Subject) -> Control | None:
        return self._state.get(subject)

    def all(self, kind: SubjectKind | None = None) -> list[Control]:
        """May be called from any thread."""
        return [message for message in list(self._state.values()) if kind in (None, message.subject[0])]

    async def publish(self, *messages: Control) -> None:
        """Each is in force here once it is durable, and all are on return. Raises `Unrecordable`."""
        secrets = self._keys.ring("control")
        values = [message.encode(secrets) for message in messages]
        writes = [self._log.append(Topic.CONTROL, m.key, v) for m, v in zip(messages, values, strict=True)]
        for message, value, write in zip(messages, values, writes, strict=True):
            await write
            self._apply(message, value)

    def _apply(self, message: Control, value: bytes) -> None:
        self._learnt.add(hash(value))
        known = self._state.get(message.subject)
        if known is None or message.version > known.version:
            self._state[message.subject] = message
            self._unsaved.add(value)
            self.generation += 1

    def _learn(self, values: Iterable[bytes]) -> None:
        """Whatever is not authentic is ignored here; the processors raise the alert."""
        if news := [value for value in values if hash(value) not in self._learnt]:
            secrets = self._keys.ring("control")
            for value in news:
                with suppress(ValueError):
                    self._apply(Control.decode(value, secrets), value)

    async def _read(self, *, follow: bool) -> None:
        async for entries in self._log.read(Topic.CONTROL, follow=follow):
            self._learn(entry.value for entry in entries)

    async def _follow(self) -> None:
        while True:
            with suppress(TimeoutError, CustomsError):  # the log reports its own outages
                async with asyncio.timeout(REREAD_SECONDS):
                    await self._read(follow=True)
            await pause(RETRY_SECONDS)

    async def _keep_synced(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            await self._sync()

    async def _sync(self) -> None:
        """Merge with the file, both ways. A disk that fails is tried again at the next turn."""
        with suppress(OSError, CustomsError):
            theirs, self._read_to = await asyncio.to_thread(self._exchange, ours := set(self._unsaved))
            self._learn(theirs)
            self._unsaved.difference_update(ours, theirs)

    def _exchange(self, ours: set[bytes]) -> tuple[list[bytes], int]:
        """Append those of our lines that no other process has. Gives the others' new lines, and the end."""
        private_folder(self._path.parent)
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(self._read_to if self._read_to <= file.tell() else 0)
            theirs = file.read().splitlines()
            if news := ours.difference(theirs):
                # The first line feed ends whatever a crash left half written.
                file.write(b"\n".join([b"", *news, b""]))
                file.flush()
                os.fsync(file.fileno())
            return theirs, file.tell()
