"""Reads a journal's rows without trusting them, and gets what it can out of a damaged file."""

import itertools
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Final

from infra.files import private_folder

PAGE_BYTES: Final = 16384
# How far the offsets jump when a file's end is unknown, so that none is ever used twice.
UNKNOWN_TAIL: Final = 2**32
_PAGE_COUNT: Final = slice(28, 32)  # in SQLite's header; zero means the size of the file

Row = tuple[int, int, int, bytes]  # next, count, time, data


def bounds(count: int, data: bytes) -> list[int] | None:
    """Where each of a row's values begins, and the last ends. None if the count and the data disagree."""
    try:
        found = list(itertools.accumulate(struct.unpack_from(f"<{count}I", data), initial=4 * count))
    except (struct.error, TypeError):
        return None
    return found if found[-1] == len(data) else None


def _count_of(data: bytes) -> int | None:
    """The one count that fits the data, if any does."""
    size = 0
    for count, (length,) in enumerate(struct.iter_unpack("<I", data[: len(data) // 4 * 4]), 1):
        if (size := size + 4 + length) >= len(data):
            return count if size == len(data) else None
    return None


def readable_rows(db: sqlite3.Connection) -> Iterator[Row]:
    """Every row, mended. One that is past mending leaves a hole, which the ledger reports as a gap."""
    end = None
    try:
        for after, written, data in db.execute("SELECT next, time, data FROM batches"):
            if count := isinstance(data, bytes) and _count_of(data):
                end = after if end is None else end + count
                yield end, count, written, data
            else:
                end = after if end is None else max(end + 1, after)
                yield end, 0, written, b""
    except sqlite3.DatabaseError:
        yield (end or 0) + UNKNOWN_TAIL, 0, 0, b""


def folder_for(path: Path) -> Path:
    """Where what is damaged in this journal is kept. `damaged.discard` empties it."""
    return private_folder(path.parent.parent / "damaged")


def set_aside(path: Path) -> Path:
    kept = folder_for(path) / f"{path.stem}-{path.stat().st_mtime_ns}.db"
    for suffix in ("", "-wal"):
        if Path(f"{path}{suffix}").exists():
            shutil.copy(f"{path}{suffix}", f"{kept}{suffix}")
    return kept


def rows_of_damaged(kept: Path, empty: Path) -> Iterator[Row]:
    """The rows of a file that was set aside. Its first page holds no events, so an empty journal's serves."""
    first_page = bytearray(empty.read_bytes()[:PAGE_BYTES])
    first_page[_PAGE_COUNT] = bytes(4)
    with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
        for part in kept.parent.glob(f"{kept.name}*"):
            shutil.copy(part, scratch)
        with Path(scratch, kept.name).open("r+b") as file:
            file.write(first_page)
        with closing(sqlite3.connect(Path(scratch, kept.name))) as db:
            yield from readable_rows(db)
