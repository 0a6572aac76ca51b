"""Keeps the detectors' compiled patterns between commands, since compiling them takes a second.

A process that serves traffic compiles its own, so that no file elsewhere decides what is masked, unless its
operator names a folder in CUSTOMS_PATTERN_CACHE.
"""

import os
from contextlib import suppress
from pathlib import Path

from detectors.patterns import Patterns
from infra.files import write_private

MAX_FILES = 32
_VARIABLE = "CUSTOMS_PATTERN_CACHE"


class PatternCache:
    def __init__(self) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "customs/patterns")
        self._folder = Path(os.environ.get(_VARIABLE) or usual)

    def get(self, digest: str) -> bytes:
        with suppress(OSError, RuntimeError):  # the user may have no home folder
            return (self._folder.expanduser() / digest).read_bytes()
        return b""

    def put(self, digest: str, compiled: bytes) -> None:
        with suppress(OSError, RuntimeError):
            write_private(path := self._folder.expanduser() / digest, compiled)
            for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_FILES]:
                old.unlink()


def reuse_patterns(*, serving: bool = False) -> None:
    if not serving or os.environ.get(_VARIABLE):
        Patterns.cache = PatternCache()
