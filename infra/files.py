"""Files that only their owner can read, and locks between processes."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def private_folder(path: Path) -> Path:
    """Make the folder, and any that are missing above it, for the owner alone."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        if path.name == ".customs":  # where keys and secrets go by default, which may be inside a repository
            (path / ".gitignore").write_text("*\n")
    return path


def write_private(path: Path, content: bytes, *, replace: bool = True) -> None:
    """Write a file whole or not at all, and durably. Without `replace`, the first of several writers wins."""
    descriptor, draft = tempfile.mkstemp(".draft", dir=private_folder(path.parent))
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def try_lock(path: Path, mode: int = fcntl.LOCK_EX) -> BinaryIO | None:
    """Held until the file is closed or the process ends, however it ends. None if it is taken."""
    private_folder(path.parent)
    file = path.open("ab")
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One thread of one process at a time is inside, for each folder."""
    descriptor = os.open(private_folder(folder), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
