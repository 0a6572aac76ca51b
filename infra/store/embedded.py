"""Shares the embedded engine, whose folder only one process at a time may open.

Whoever has the engine open holds `engine.lock`. The processors hold `owner.lock` from the moment they want
the engine until they stop, and serve everyone else over a socket. While nobody holds `owner.lock`, any
process may borrow the engine; it gives it back when it has been idle for a moment, or as soon as its running
operations end once the processors want it.
"""

import contextlib
import fcntl
import logging
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Final

from infra.files import private_folder, try_lock
from infra.store.base import Columns, Proxy, Store, StoreUnavailable
from infra.store.remote import Remote, Server
from schemas.errors import ConfigError

if TYPE_CHECKING:
    from infra.store.driver import Driver

WAIT_SECONDS: Final = 120
POLL_SECONDS: Final = 0.05
LINGER_SECONDS: Final = 2.0

log = logging.getLogger(__name__)


def _drop_copies_of_links(engine: Path) -> None:
    """A backup by zip or scp turns the engine's links into folders, which stop it and escape erasure."""
    if (engine / "store").is_dir():
        for path in (engine / "metadata/customs", *engine.glob("data/customs/*")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)


class Embedded(Proxy):
    _shared: ClassVar[dict[Path, "Embedded"]] = {}

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._guard = threading.RLock()
        self._engine: Driver | None = None
        self._held = contextlib.ExitStack()
        self._operations: Counter[int] = Counter()  # in progress, by thread
        self._last_used = 0.0
        self._users = 0
        self._owner = False

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, serve: bool) -> Iterator["Embedded"]:
        """Openings of one folder within a process share one engine."""
        try:
            folder = private_folder(folder).resolve()
        except OSError as error:
            raise ConfigError(f"{folder}: {error.strerror}") from None
        if "?" in str(folder):
            raise ConfigError(
                f"{folder}: the embedded engine cannot use a path with ? in it; change data_dir"
            )
        store = cls._shared.setdefault(folder, cls(folder))
        with store._guard:
            store._users += 1
        try:
            with store._serving() if serve and not store._owner else contextlib.nullcontext():
                yield store
        finally:
            with store._guard:
                store._users -= 1
                if not store._users:
                    store._release()

    def forward(self, method: str, *arguments: Any, **options: Any) -> Generator[Columns, None, None]:
        with self._reach() as store:
            yield from getattr(store, method)(*arguments, **options) or ()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        owner = next(filter(None, (try_lock(self._folder / "owner.lock") for _ in self._attempts())))
        with owner:
            self._owner = True
            try:
                with self._reach() as engine:
                    engine.query("SELECT 1")  # migrates, or refuses a newer store
                    with contextlib.closing(Server(engine, self._folder / "socket")):
                        yield
            finally:
                self._owner = False

    @contextlib.contextmanager
    def _reach(self) -> Iterator[Store]:
        thread = threading.get_ident()
        for _ in self._attempts():
            with self._guard:
                # A thread in the middle of an operation goes on, or it would wait for itself.
                if (self._owner or self._operations[thread] or not self._wanted()) and self._acquire():
                    self._operations[thread] += 1
                    break
            if remote := Remote.connect(self._folder / "socket"):
                with contextlib.closing(remote):
                    yield remote
                return
        try:
            assert self._engine
            yield self._engine
        finally:
            with self._guard:
                self._operations -= Counter([thread])
                self._last_used = time.monotonic()

    def _attempts(self) -> Iterator[int]:
        for attempt in range(int(WAIT_SECONDS / POLL_SECONDS)):
            yield attempt
            if attempt == int(2 * LINGER_SECONDS / POLL_SECONDS):
                log.warning("waiting for another process to finish with the store in %s", self._folder)
            time.sleep(POLL_SECONDS)
        raise StoreUnavailable(f"another process has held the store in {self._folder} for {WAIT_SECONDS} s")

    def _wanted(self) -> bool:
        probe = try_lock(self._folder / "owner.lock", fcntl.LOCK_SH)
        if probe:
            probe.close()
        return probe is None

    def _acquire(self) -> bool:
        if self._engine is None and (lock := try_lock(self._folder / "engine.lock")):
            from infra.store.driver import engine

            self._held.enter_context(lock)
            # The driver stages each insert in a temporary file, which kill -9 leaves behind.
            shutil.rmtree(self._folder / "staging", ignore_errors=True)
            self._held.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            tempfile.tempdir = str(private_folder(self._folder / "staging"))
            _drop_copies_of_links(self._folder / "engine")
            self._engine = self._held.enter_context(contextlib.closing(engine(str(self._folder / "engine"))))
            threading.Thread(target=self._give_back, args=[self._engine], daemon=True).start()
        return self._engine is not None

    def _give_back(self, engine: Store) -> None:
        while self._engine is engine:
            time.sleep(4 * POLL_SECONDS)
            with self._guard:
                idle = self._engine is engine and not self._operations and not self._owner
                if idle and (time.monotonic() - self._last_used > LINGER_SECONDS or self._wanted()):
                    self._release()

    def _release(self) -> None:
        self._engine = None
        self._held.close()
