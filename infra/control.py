"""The control state: for each subject, the authentic and durable message with the highest version.

It is a cache of the control topic. A copy on disk, to which each change appends a line, carries it through a
restart during an outage, and from one process to the others on this machine while Kafka is away.

Every process follows it, so this is also where a replica finds that its keys are not the others', and where
an erasure reaches the replica's damaged files.
"""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final, NamedTuple, Self

import orjson
from cachetools import LRUCache

from infra.files import locked, write_private
from infra.keys import ANNOUNCED, Keys, OtherKeys
from infra.log import damaged
from infra.tasks import pause
from schemas.alerts import RETENTION_DAYS
from schemas.config import Config
from schemas.control import Control, Subject, SubjectKind
from schemas.errors import CustomsError
from schemas.log import Log, Topic

CATCH_UP_SECONDS: Final = 3
SYNC_SECONDS: Final = 0.5
RETRY_SECONDS: Final = 1
# A consumer cannot always tell that its topic was recreated, so it starts again from time to time.
REREAD_SECONDS: Final = 600
MAX_SHARED: Final = 50_000
SPARE_LINES: Final = 1000  # the file is written anew once it has twice the lines that it needs, and these


class _Place(NamedTuple):
    """How much of which file has been read."""

    inode: int | None
    size: int
    lines: int


class ControlState:
    def __init__(self, config: Config, keys: Keys, log: Log) -> None:
        self.generation = 0  # rises with each change
        self._config, self._keys, self._log = config, keys, log
        self._path = config.data_dir / "control" / "state.jsonl"
        self._state: dict[Subject, Control] = {}
        self.get: Callable[[Subject], Control | None] = self._state.get
        self._learnt: set[int] = set()  # hashes of the authentic values, which need no second look
        self._unsaved: set[bytes] = set()
        self._shared: LRUCache[bytes, dict[str, Any]] = LRUCache(MAX_SHARED)
        self._place = _Place(None, 0, 0)
        self._refusal: OtherKeys | None = None

    async def __aenter__(self) -> Self:
        """Raises `OtherKeys`. If Kafka shows that only later, the block is cancelled and raises it then."""
        self._keys.ring("control")  # a damaged ring is reported now
        self._on_trial = bool(self._config.kafka) and self._keys.on_trial()
        await self._sync()
        with suppress(TimeoutError, CustomsError):
            async with asyncio.timeout(CATCH_UP_SECONDS):
                await self._read(follow=False)
                await self._announce_keys()
                if self._on_trial:  # of replicas that start together, the first to announce wins
                    await self._read(follow=False)
        if self._refusal:
            raise self._refusal
        await self._sync()
        self._user = asyncio.current_task()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._keep_synced())]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._sync()
        if self._refusal:
            raise self._refusal

    def all(self, kind: SubjectKind | None = None) -> list[Control]:
        """May be called from any thread."""
        return [message for message in list(self._state.values()) if kind in (None, message.subject[0])]

    async def publish(self, *messages: Control) -> None:
        """Each is in force here once it is durable, and all are on return. Raises `Unrecordable`."""
        secrets = self._keys.ring("control")
        messages = tuple(map(self._as_latest, messages))
        values = [message.encode(secrets) for message in messages]
        writes = [self._log.append(Topic.CONTROL, m.key, v) for m, v in zip(messages, values, strict=True)]
        for message, value, write in zip(messages, values, writes, strict=True):
            await write
            self._apply(message, value)

    def _as_latest(self, message: Control) -> Control:
        """A decision replaces what is known, even if that was dated by a clock that ran ahead."""
        known = self._state.get(message.subject)
        if known and 0 < message.version <= known.version:
            return replace(message, version=known.version + 1)
        return message

    def _apply(self, message: Control, value: bytes) -> None:
        self._learnt.add(hash(value))
        known = self._state.get(message.subject)
        if known is None or message.version > known.version:
            # A server that knows who is asking has the same pins for each person.
            subject, data = tuple(map(sys.intern, message.subject)), message.data
            if subject[0] in ("pin", "seen"):
                data = self._shared.setdefault(orjson.dumps(data), data)
            self._state[subject] = Control(subject, message.version, data)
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
            if self._on_trial and entries:
                self._judge_keys(entries[0].value)

    def _judge_keys(self, first: bytes) -> None:
        """Keys that were made here are the installation's if they wrote the topic's first message."""
        if hash(first) not in self._learnt:
            self._refusal = OtherKeys(
                f"other keys are in use on this Kafka, and those in {self._keys.folder} were made here. "
                "Replace them with the other replicas' keys, or set keys_dir. If those are lost for good, "
                "start afresh with `customs keys reset control`"
            )
            raise self._refusal
        self._keys.end_trial()
        self._on_trial = False

    async def _announce_keys(self) -> None:
        used = sorted(ANNOUNCED & self._keys.used) if self._config.kafka else ()
        if news := [Control.first_sight("keys", each) for each in used if not self.get(("keys", each))]:
            await self.publish(*news)

    async def _follow(self) -> None:
        while True:
            with suppress(TimeoutError, CustomsError):  # the log reports its own outages
                async with asyncio.timeout(REREAD_SECONDS):
                    await self._read(follow=True)
            if self._refusal and self._user:
                self._user.cancel()
                return
            await pause(RETRY_SECONDS)

    async def _keep_synced(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            await self._sync()
            with suppress(OSError, CustomsError):  # tried again at the next turn
                await asyncio.to_thread(self._discard_damaged)
                await self._announce_keys()

    def _discard_damaged(self) -> None:
        """A copy goes with the next erasure, or else with the alert that names it."""
        if damaged.copies(self._config.data_dir):
            erased = [message.version / 1e6 for message in self.all("erasure")]
            damaged.discard(self._config.data_dir, max([time.time() - RETENTION_DAYS * 86_400, *erased]))

    async def _sync(self) -> None:
        """Merge with the file, both ways. A disk that fails is tried again at the next turn."""
        with suppress(OSError, CustomsError):
            before, ours = self._place, set(self._unsaved)
            theirs, self._place = await asyncio.to_thread(self._exchange, ours)
            self._learn(theirs)
            self._unsaved.difference_update(ours, theirs)
            if before.inode is not None and (
                before.inode != self._place.inode or before.size > self._place.size
            ):
                self._unsaved |= await asyncio.to_thread(self._everything) - set(theirs)  # it was replaced
            elif self._place.lines > 2 * len(self._state) + SPARE_LINES:
                await asyncio.to_thread(self._compact)

    def _everything(self) -> set[bytes]:
        secrets = self._keys.ring("control")
        return {message.encode(secrets) for message in self.all()}

    def _exchange(self, ours: set[bytes]) -> tuple[list[bytes], _Place]:
        """Append those of our lines that no other process has. Gives the others' new lines."""
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        with locked(self._path.parent), os.fdopen(os.open(self._path, flags, 0o600), "a+b") as file:
            status, place = os.fstat(file.fileno()), self._place
            if place.inode != status.st_ino or place.size > status.st_size:
                place = _Place(status.st_ino, 0, 0)
            file.seek(place.size)
            theirs = list(filter(None, file.read().splitlines()))
            if news := ours.difference(theirs):
                # The first line feed ends whatever a crash left half written.
                file.write(b"\n".join([b"", *news, b""]))
                file.flush()
                os.fsync(file.fileno())
            return theirs, _Place(place.inode, file.tell(), place.lines + len(theirs) + len(news))

    def _compact(self) -> None:
        with locked(self._path.parent):
            if self._path.stat().st_size == self._place.size:  # no other process has added to it
                write_private(self._path, b"\n".join([*self._everything(), b""]))
