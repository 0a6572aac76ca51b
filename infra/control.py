"""The control state: for each subject, the authentic message with the highest version.

It is a cache of the control topic. A copy on disk carries it through a restart during an outage, and from
one process to the others on this machine while Kafka is away.
"""

import asyncio
import fcntl
from collections.abc import Iterable
from contextlib import suppress
from typing import Final, Self

from infra.keys import Keys, private_folder, write_private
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
        self.generation = 0
        self._keys, self._log = keys, log
        self._path = config.data_dir / "control" / "state.jsonl"
        self._state: dict[Subject, Control] = {}
        self._encoded: dict[Subject, bytes] = {}  # of the messages that are durable
        self._saved: set[bytes] = set()
        self._unsaved = False
        self._file_stamp: tuple[int, int] | None = None

    async def __aenter__(self) -> Self:
        self._keys.ring("control")  # a damaged ring is reported now
        await self._sync()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._keep_synced())]
        with suppress(TimeoutError, CustomsError):
            async with asyncio.timeout(CATCH_UP_SECONDS):
                await self._read(follow=False)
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
        """In force in this process at once, and durable on return. Raises `Unrecordable`."""
        secrets = self._keys.ring("control")
        encoded = [message.encode(secrets) for message in messages]
        writes = [self._log.append(Topic.CONTROL, m.key, e) for m, e in zip(messages, encoded, strict=True)]
        for message in messages:
            self._apply(message)
        for message, value, write in zip(messages, encoded, writes, strict=True):
            await write
            self._apply(message, value)

    def _apply(self, message: Control, durable_as: bytes | None = None) -> None:
        known = self._state.get(message.subject)
        if known is None or message.version > known.version:
            self._state[message.subject] = known = message
            self.generation += 1
        if durable_as and message.version == known.version:
            self._encoded[message.subject] = durable_as
            self._unsaved |= durable_as not in self._saved

    def _learn(self, values: Iterable[bytes]) -> None:
        """Whatever is not authentic is ignored here; the processors raise the alert."""
        secrets = self._keys.ring("control")
        for value in values:
            with suppress(ValueError):
                self._apply(Control.decode(value, secrets), value)

    async def _read(self, *, follow: bool) -> None:
        async for entries in self._log.read(Topic.CONTROL, follow=follow):
            self._learn(entry.value for entry in entries if entry.value not in self._saved)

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
            if self._stamp() != self._file_stamp:
                self._file_stamp, lines = await asyncio.to_thread(self._load)
                new, self._saved = lines - self._saved, lines
                self._learn(new)
                self._unsaved = not lines.issuperset(self._encoded.values())
            if self._unsaved:
                lines, self._unsaved = set(self._encoded.values()), False
                try:
                    await asyncio.to_thread(self._save, lines)
                except BaseException:
                    self._unsaved = True
                    raise

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _load(self) -> tuple[tuple[int, int] | None, set[bytes]]:
        stamp = self._stamp()
        return stamp, set(self._path.read_bytes().splitlines() if stamp else ())

    def _save(self, lines: set[bytes]) -> None:
        with (private_folder(self._path.parent) / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # What another process wrote since the last look stays, until a later turn has weighed it.
            theirs = self._load()[1] - self._saved
            write_private(self._path, b"".join(line + b"\n" for line in lines | theirs))
