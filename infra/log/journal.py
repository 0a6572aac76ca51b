"""A journal: one ordered sequence of values in a SQLite file, format 1. Every method blocks.

A row holds a whole batch, so a commit is one statement however many values it carries. Its key, `next`, is
the offset after its last value. Trimming empties the last row it reaches, so offsets never start again.
"""

import itertools
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, Final

from infra.files import private_folder, try_lock
from schemas.errors import CustomsError
from schemas.log import Entry

VERSION: Final = 1
BUSY_SECONDS: Final = 10
READ_BYTES: Final = 12 * 1024 * 1024
READ_ENTRIES: Final = 10_000
# Writers wait while a trim holds the file, so each step is short.
TRIM_STEP_BYTES: Final = 512 * 1024
PROBE_BYTES: Final = 256 * 1024

PROCESS_JOURNALS: Final = "events-*.db"
DISK_ERRORS: Final = (sqlite3.Error, OSError)

# Larger pages than the default halve the cost of a large event, and add nothing to that of a small one.
_SCHEMA = f"""
PRAGMA page_size = 16384;
BEGIN;
CREATE TABLE batches (next INTEGER PRIMARY KEY, count INTEGER, time INTEGER, data BLOB);
INSERT INTO batches VALUES (0, 0, 0, x'');
PRAGMA user_version = {VERSION};
COMMIT;
PRAGMA journal_mode = WAL;
"""


class Journal:
    """Any number of processes and threads may use one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = source_of(path)
        self._lock = threading.Lock()
        if not path.exists():
            _create(path)
        self._db = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version != VERSION:
                raise CustomsError(f"{path} has format {version}, which this version of Customs cannot read")
            # secure_delete: a trimmed body must not linger in a free page once it has been erased.
            for pragma in ("synchronous=FULL", "fullfsync=ON", "secure_delete=ON", "wal_autocheckpoint=400"):
                self._db.execute(f"PRAGMA {pragma}")
        except BaseException:
            self._db.close()
            raise

    def append(self, values: Sequence[bytes]) -> None:
        """All of the values are on disk when this returns."""
        data = b"".join([struct.pack(f"<{len(values)}I", *map(len, values)), *values])
        with self._lock:
            self._db.execute(
                "INSERT INTO batches VALUES ((SELECT max(next) FROM batches) + ?1, ?1, ?2, ?3)",
                (len(values), int(time.time()), data),
            )

    def probe(self) -> None:
        """Raises unless an event of the usual largest size could be written now."""
        with self._lock:
            self._db.execute("CREATE TABLE IF NOT EXISTS probe (data BLOB)")
            self._db.execute("INSERT INTO probe VALUES (randomblob(?))", (PROBE_BYTES,))
            self._db.execute("DELETE FROM probe")

    def read(self, offset: int, max_bytes: int = READ_BYTES) -> list[Entry]:
        """Entries from the offset, or from the oldest one kept. The limits are met to the nearest batch."""
        entries: list[Entry] = []
        query = "SELECT next, count, data FROM batches WHERE next > ? ORDER BY next"
        with self._lock, closing(self._db.execute(query, (offset,))) as rows:
            for after, count, data in rows:
                bounds = itertools.accumulate(struct.unpack_from(f"<{count}I", data), initial=4 * count)
                entries += [
                    Entry(self.source, at, data[start:stop])
                    for at, (start, stop) in enumerate(itertools.pairwise(bounds), after - count)
                    if at >= offset
                ]
                max_bytes -= len(data)
                if max_bytes <= 0 or len(entries) >= READ_ENTRIES:
                    break
        return entries

    def span(self) -> range:
        """The offsets that the file holds."""
        with self._lock:
            query = "SELECT (SELECT min(next) FROM batches), (SELECT max(next) FROM batches)"
            return range(*self._db.execute(query).fetchone())

    def trim(self, offset: int, *, written_before: float = float("inf")) -> bool:
        """Remove the oldest whole batches below the offset: one step's worth. False when there are none."""
        query = "SELECT next, time, length(data) FROM batches WHERE next <= ? AND count > 0 ORDER BY next"
        cut, size = 0, 0
        with self._lock:
            with closing(self._db.execute(query, (offset,))) as rows:
                for after, written, length in rows:
                    if written >= written_before or size >= TRIM_STEP_BYTES:
                        break
                    cut, size = after, size + length
            if cut:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    self._db.execute("DELETE FROM batches WHERE next < ?", (cut,))
                    self._db.execute("UPDATE batches SET count = 0, data = x'' WHERE next = ?", (cut,))
        return bool(cut)

    def scrub(self) -> bool:
        """Empty the write-ahead log, which still holds what was trimmed. False if another process is busy."""
        with self._lock:
            self._db.execute("PRAGMA busy_timeout = 0")
            try:
                return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    def close(self) -> None:
        with self._lock:
            self._db.close()


def source_of(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def _create(path: Path) -> None:
    """The file appears complete or not at all, and the first of several racing processes wins."""
    draft = private_folder(path.parent) / f"{os.urandom(8).hex()}.draft"
    try:
        draft.touch(0o600)
        with closing(sqlite3.connect(draft, isolation_level=None)) as db:
            db.executescript(_SCHEMA)
        os.link(draft, path)
    except FileExistsError:
        pass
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
