"""Lends the embedded engine to other processes, over a socket that only its owner can open.

A connection carries one operation. Messages are pickles: both ends are the same user, who can already
read and write every file of the store.
"""

import contextlib
import os
import socket
import socketserver
import tempfile
import threading
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final

from infra.store.base import Columns, Proxy, Store, StoreUnavailable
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


class Server(socketserver.ThreadingUnixStreamServer):
    request_queue_size = MAX_OPERATIONS

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path
        self._peers: set[socket.socket] = set()
        self._operations = threading.Semaphore(MAX_OPERATIONS)
        path.unlink(missing_ok=True)
        with _address(path) as address:
            super().__init__(address, socketserver.BaseRequestHandler)
        path.chmod(0o600)
        threading.Thread(target=self.serve_forever, args=[ACCEPT_SECONDS], name="store", daemon=True).start()

    def close(self) -> None:
        """Returns once no operation is using the store."""
        self._path.unlink(missing_ok=True)
        self.shutdown()
        for peer in list(self._peers):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def finish_request(self, request: Any, client_address: object) -> None:
        self._peers.add(request)
        channel = Connection(os.dup(request.fileno()))
        with self._operations, channel, contextlib.suppress(OSError, EOFError):
            name, arguments, options = channel.recv()
            try:
                for block in getattr(self._store, name)(*arguments, **options) or ():
                    channel.send(("more", block))
                channel.send(("done", None))
            except CustomsError as error:
                channel.send(("error", error))
        self._peers.discard(request)


class Remote(Proxy):
    """One operation on the engine that another process holds."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel

    @classmethod
    def connect(cls, path: Path) -> "Remote | None":
        with socket.socket(socket.AF_UNIX) as peer, _address(path) as address:
            return None if peer.connect_ex(address) else cls(Connection(peer.detach()))

    def close(self) -> None:
        self._channel.close()

    def forward(self, method: str, *arguments: Any, **options: Any) -> Generator[Columns, None, None]:
        try:
            self._channel.send((method, arguments, options))
            for state, value in iter(self._channel.recv, ("done", None)):
                if state == "error":
                    raise value
                yield value
        except (OSError, EOFError):
            raise StoreUnavailable("the process that holds the store stopped; try again") from None
