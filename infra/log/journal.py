"""A journal: one ordered sequence of values in a SQLite file, format 1. Every method blocks.

A row holds a whole batch, so a commit is one statement however many values it carries. Its key, `next`, is
the offset after its last value. Trimming empties the last row it reaches, so offsets never start again.

Whoever finds a file deleted or damaged builds it again, under the same name and with the same offsets, from
what can still be read. A deleted file can be read whole through a connection that was open.
"""

import itertools
import logging
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, Final, TypeVar

from infra.files import locked, try_lock
from infra.log import salvage
from schemas.alerts import pipeline_alert
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing

logger = logging.getLogger(__name__)

VERSION: Final = 1
BUSY_SECONDS: Final = 10
REBUILDS: Final = 3  # for one operation
MAX_CHECKED_BYTES: Final = 256 * 1024 * 1024  # a larger file would hold up the start
READ_BYTES: Final = 12 * 1024 * 1024
READ_ENTRIES: Final = 10_000
# Writers wait while a trim holds the file, so each step is short.
TRIM_STEP_BYTES: Final = 512 * 1024
PROBE_BYTES: Final = 256 * 1024

PROCESS_JOURNALS: Final = "events-*.db"
DISK_ERRORS: Final = (sqlite3.Error, OSError)

_TABLE: Final = "CREATE TABLE batches (next INTEGER PRIMARY KEY, count INTEGER, time INTEGER, data BLOB)"
_LAYOUT: Final = """SELECT journal_mode, rootpage, CAST(sql AS BLOB) FROM pragma_journal_mode, sqlite_master
    WHERE name = 'batches'"""
# Larger pages than the default halve the cost of a large event, and add nothing to that of a small one.
_SCHEMA = f"""
PRAGMA page_size = {salvage.PAGE_BYTES};
BEGIN;
{_TABLE};
PRAGMA user_version = {VERSION};
COMMIT;
PRAGMA journal_mode = WAL;
"""


_DAMAGE: Final = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_READONLY,
)

Report = Callable[[Outgoing], object]  # publishes an alert, from any thread
Result = TypeVar("Result")


class _Damaged(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class Journal:
    """Any number of processes and threads may use one file."""

    def __init__(self, path: Path, report: Report = lambda alert: None, *, create: bool = True) -> None:
        self.path, self.source, self._report, self._create = path, source_of(path), report, create
        self._files = str(path), f"{path}-wal"
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._opened: tuple[int, ...] = ()
        self._use(lambda db: None)

    def _inodes(self) -> tuple[int, ...]:
        try:
            return tuple([os.stat(name).st_ino for name in self._files])  # noqa: PTH116
        except FileNotFoundError:
            return ()

    def _use(self, operation: Callable[[sqlite3.Connection], Result]) -> Result:
        """The operation's result counts only if the file was sound, and was still in its place afterwards."""
        for _ in range(REBUILDS):
            with self._lock:
                try:
                    result, damage = operation(self._db or self._connect()), None
                    if self._inodes() == self._opened:
                        return result
                except sqlite3.DatabaseError as error:
                    if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGE:
                        raise
                    damage = str(error)
                except UnicodeDecodeError:  # SQLite's complaint quotes the damaged bytes
                    damage = "its schema is wrong"
                message = self._rebuild(damage)
            if message:
                logger.error("%s", message)
                title = "A journal was damaged" if damage else "A journal was deleted"
                rule = "journal.damaged" if damage else "journal.deleted"
                self._report(pipeline_alert(rule, title, message, self.source, time.time()))
        raise OSError(f"{self.path} keeps being deleted or damaged")

    def _connect(self) -> sqlite3.Connection:
        with locked(self.path.parent):
            if (self._create or self._opened) and not self.path.exists():
                _build(self.path, lambda _: ())
            self._opened = (self.path.stat().st_ino,)
            db = sqlite3.connect(self.path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            try:
                if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                    raise CustomsError(
                        f"{self.path} has format {version}, which this version of Customs cannot read"
                    )
                if version != VERSION or db.execute(_LAYOUT).fetchall() != [("wal", 2, _TABLE.encode())]:
                    raise _Damaged("its header is wrong")
                # Appending to a damaged page could overwrite events.
                checked = self._create and self.path.stat().st_size < MAX_CHECKED_BYTES
                if checked and db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    raise _Damaged("SQLite's check fails")
                # secure_delete: a trimmed body must not linger in a free page once it has been erased.
                for pragma in (
                    "synchronous=FULL",
                    "fullfsync=ON",
                    "secure_delete=ON",
                    "wal_autocheckpoint=400",
                ):
                    db.execute(f"PRAGMA {pragma}")
            except BaseException:
                db.close()
                raise
            self._db, self._opened = db, self._inodes()
        return db

    def _rebuild(self, damage: str | None) -> str | None:
        """Says what was done, unless another process has already done it."""
        message, db = None, self._db
        with locked(self.path.parent):
            present = self.path.exists()
            if present and self.path.stat().st_ino not in self._opened:
                pass
            elif present and damage:
                kept = salvage.set_aside(self.path)
                _build(self.path, partial(salvage.rows_of_damaged, kept))
                message = f"{self.path} is damaged ({damage}), and was set aside as {kept}."
            elif db:
                _build(self.path, lambda _: salvage.readable_rows(db))
                message = f"{self.path} was deleted while in use."
        if db:
            db.close()
        self._db = None
        return (
            message and f"{message} It was built again from what could be read; any loss shows as chain.gap."
        )

    def append(self, values: Sequence[bytes]) -> None:
        """All of the values are on disk when this returns. Across a rebuild, they may be there twice."""
        data = b"".join([struct.pack(f"<{len(values)}I", *map(len, values)), *values])
        statement = "INSERT INTO batches VALUES ((SELECT max(next) FROM batches) + ?1, ?1, ?2, ?3)"
        self._use(lambda db: db.execute(statement, (len(values), int(time.time()), data)))

    def probe(self) -> None:
        """Raises unless an event of the usual largest size could be written now."""
        script = f"""CREATE TABLE IF NOT EXISTS probe (data BLOB);
            INSERT INTO probe VALUES (randomblob({PROBE_BYTES})); DELETE FROM probe"""
        self._use(lambda db: db.executescript(script))

    def read(self, offset: int, max_bytes: int = READ_BYTES) -> list[Entry]:
        """Entries from the offset, or from the oldest one kept. The limits are met to the nearest batch."""
        return self._use(partial(self._read, offset, max_bytes))

    def _read(self, offset: int, max_bytes: int, db: sqlite3.Connection) -> list[Entry]:
        entries: list[Entry] = []
        query, end = "SELECT next, count, data FROM batches WHERE next > ? ORDER BY next", offset
        with closing(db.execute(query, (offset,))) as rows:
            for after, count, data in rows:
                if not (bounds := salvage.bounds(count, data)) or (count and after - count > end):
                    raise _Damaged(f"the batch after offset {end} does not add up")
                entries += [
                    Entry(self.source, at, data[start:stop])
                    for at, (start, stop) in enumerate(itertools.pairwise(bounds), after - count)
                    if at >= offset
                ]
                end, max_bytes = after, max_bytes - len(data)
                if max_bytes <= 0 or len(entries) >= READ_ENTRIES:
                    break
        return entries

    def span(self) -> range:
        """The offsets that the file holds."""
        query = "SELECT (SELECT min(next) FROM batches), (SELECT max(next) FROM batches)"
        return range(*self._use(lambda db: db.execute(query).fetchone()))

    def trim(self, offset: int, *, written_before: float = float("inf")) -> bool:
        """Remove the oldest whole batches below the offset: one step's worth. False when there are none."""

        def step(db: sqlite3.Connection) -> bool:
            query = (
                "SELECT next, time, length(data) AS size FROM batches WHERE next <= ? AND size ORDER BY next"
            )
            cut, size = 0, 0
            with closing(db.execute(query, (offset,))) as rows:
                for after, written, length in rows:
                    if written >= written_before or size >= TRIM_STEP_BYTES:
                        break
                    cut, size = after, size + length
            if cut:
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    db.execute("DELETE FROM batches WHERE next < ?", (cut,))
                    db.execute("UPDATE batches SET count = 0, data = x'' WHERE next = ?", (cut,))
            return bool(cut)

        return self._use(step)

    def scrub(self) -> bool:
        """Empty the write-ahead log, which still holds what was trimmed. False if another process is busy."""

        def checkpoint(db: sqlite3.Connection) -> bool:
            db.execute("PRAGMA busy_timeout = 0")
            try:
                return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

        return self._use(checkpoint)

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()


def source_of(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def _build(path: Path, rows: Callable[[Path], Iterable[salvage.Row]]) -> None:
    """The file appears complete or not at all. `rows` is given an empty journal. Hold the folder's lock."""
    draft = path.with_name(f"{os.urandom(8).hex()}.draft")
    try:
        draft.touch(0o600)
        with closing(sqlite3.connect(draft)) as db:
            db.executescript(_SCHEMA)
            with db:
                db.executemany("INSERT INTO batches VALUES (?, ?, ?, ?)", rows(draft))
                db.execute("INSERT INTO batches SELECT 0, 0, 0, x'' WHERE NOT EXISTS (SELECT 1 FROM batches)")
        for suffix in ("-wal", "-shm"):  # these belong to the file that had the name before
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def process_journals(folder: Path) -> list[Path]:
    """The files that belong to one process at a time, whether or not one holds them now."""
    return sorted(folder.glob(PROCESS_JOURNALS))


def claim(folder: Path) -> tuple[Path, BinaryIO]:
    """A journal that no live process writes to, or the name for a new one, and its lock."""
    fresh = (folder / f"events-{os.urandom(6).hex()}.db" for _ in itertools.count())
    candidates = itertools.chain(process_journals(folder), fresh)
    return next((path, lock) for path in candidates if (lock := try_lock(path.with_suffix(".lock"))))
