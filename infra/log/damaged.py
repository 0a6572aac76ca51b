"""Deletes the copies of damaged journals and spool entries, which hold payloads.

One person's events cannot be told from the rest in a damaged file, so an erasure takes every earlier copy.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path

from infra.files import locked


def copies(data_dir: Path) -> list[Path]:
    return sorted(data_dir.glob("damaged/*"))


def discard(data_dir: Path, before: float) -> None:
    """Deletes those that were set aside before this time, in seconds since the epoch."""
    with ExitStack() as locks:
        # A journal is built again from its copy, under its folder's lock.
        for folder in filter(Path.is_dir, (data_dir / "journal", data_dir / "spool")):
            locks.enter_context(locked(folder))
        for path in copies(data_dir):
            if path.stat().st_mtime < before:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
