"""Lends the embedded engine to other processes, over a socket that only its owner can open.

A connection carries one operation. Messages are pickles: both ends are the same user, who can already
read and write every file of the store.
"""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final

from infra.store.base import Columns, Parameters, Store, StoreUnavailable
from schemas.errors import CustomsError

MAX_ADDRESS_BYTES: Final = 100  # sun_path holds 104 bytes on macOS and 108 on Linux
MAX_OPERATIONS: Final = 64
ACCEPT_SECONDS: Final = 0.1


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A name for the socket that is short enough to bind or connect to."""
    if len(os.fsencode(path)) <= MAX_ADDRESS_BYTES:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        Path(short, "store").symlink_to(path.parent)
        yield f"{short}/store/{path.name}"


class Server:
    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._closing = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        with _address(path) as address:
            self._listener.bind(address)
        path.chmod(0o600)
        self._listener.listen(MAX_OPERATIONS)
        self._listener.settimeout(ACCEPT_SECONDS)
        self._acceptor = threading.Thread(target=self._accept, name="store-socket", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Returns once no operation is using the store."""
        self._path.unlink(missing_ok=True)
        self._closing.set()
        self._acceptor.join()
        self._listener.close()
        for peer, thread in list(self._peers.items()):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        while not self._closing.wait(ACCEPT_SECONDS if len(self._peers) >= MAX_OPERATIONS else 0):
            if len(self._peers) < MAX_OPERATIONS:
                with contextlib.suppress(OSError):
                    peer, _ = self._listener.accept()
                    self._peers[peer] = thread = threading.Thread(
                        target=self._serve, args=[peer], daemon=True
                    )
                    thread.start()

    def _serve(self, peer: socket.socket) -> None:
        try:
            with peer, Connection(os.dup(peer.fileno())) as channel, contextlib.suppress(OSError, EOFError):
                name, arguments, options = channel.recv()
                try:
                    result = getattr(self._store, name)(*arguments, **options)
                    if isinstance(result, Generator):
                        with contextlib.closing(result):
                            for block in result:
                                channel.send(("more", block))
                        result = None
                    channel.send(("done", result))
                except CustomsError as error:
                    channel.send(("error", error))
        finally:
            del self._peers[peer]


class Remote(Store):
    """One operation on the engine that another process holds."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel

    @classmethod
    def connect(cls, path: Path) -> "Remote | None":
        with socket.socket(socket.AF_UNIX) as peer, _address(path) as address:
            return None if peer.connect_ex(address) else cls(Connection(peer.detach()))

    def close(self) -> None:
        self._channel.close()

    def blocks(
        self, sql: str, parameters: Parameters | None = None, *, binary: bool = False, limited: bool = False
    ) -> Generator[Columns, None, None]:
        replies = self._ask("blocks", sql, parameters, binary=binary, limited=limited)
        return (block for block in replies if block is not None)

    def insert(self, table: str, columns: Columns) -> None:
        next(self._ask("insert", table, columns))

    def command(self, sql: str, parameters: Parameters | None = None) -> None:
        next(self._ask("command", sql, parameters))

    def _ask(self, name: str, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            self._channel.send((name, arguments, options))
            state = "more"
            while state == "more":
                state, value = self._channel.recv()
                if state == "error":
                    raise value
                yield value
        except (OSError, EOFError):
            raise StoreUnavailable("the process that holds the store stopped; try again") from None
