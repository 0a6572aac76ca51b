"""Keeps a child that runs as the gateway's own user out of the gateway's files, with Linux's Landlock.

Landlock can only allow. To hide a path, it is given everything that lies beside that path and beside each
folder above it, so nothing new can be made directly in those folders. By default a path is therefore hidden
only if it lies outside the folders in which the child works.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Before Linux 5.19, Landlock forbids every move of a file from one folder to another.
LEAST_ABI = 2


def is_available() -> bool:
    if sys.platform != "linux":
        return False
    from landlockpy import abi_version

    try:
        return int(abi_version()) >= LEAST_ABI
    except OSError:  # it is switched off, or a container's filter refuses it
        return False


def is_within(path: Path | str, folders: Iterable[Path | str]) -> bool:
    return any(Path(path).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def harmless_to_hide(paths: Iterable[Path], workplaces: Iterable[Path | str]) -> list[Path]:
    writable = [folder for folder in workplaces if os.access(folder, os.W_OK)]
    return [path for path in paths if not is_within(path, writable)]


def without(hidden: Collection[Path], start: Callable[[], T]) -> T:
    """Calls `start` in a thread of its own, which Landlock binds, together with whatever it starts."""
    from landlockpy import AccessFS, AccessNet, Ruleset

    on_files = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
    on_files |= AccessFS.IOCTL_DEV | AccessFS.RESOLVE_UNIX

    def confined() -> T:
        with Ruleset(handled_net=AccessNet.NONE) as rules:
            rules.allow_path("/", AccessFS.READ_DIR)
            for path in _beside({path.resolve() for path in hidden}):
                with suppress(FileNotFoundError, PermissionError):
                    rules.allow_path(path, rules.handled_fs if path.is_dir() else on_files)
            rules.restrict()
        return start()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(confined).result()


def _beside(hidden: set[Path]) -> Iterator[Path]:
    above = {folder for path in hidden for folder in path.parents}
    for folder in above:
        if not is_within(folder, hidden):
            with suppress(FileNotFoundError, PermissionError):
                # A rule for a link would be a rule for whatever it leads to.
                yield from (it for it in folder.iterdir() if it not in above | hidden and not it.is_symlink())
