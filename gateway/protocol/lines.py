"""The framing of stdio: one message on each line, wherever the chunks divide."""

from codecs import BOM_UTF8
from collections.abc import Iterator


class LineTooLong:
    """Stands, once, for a line that has passed the limit. The rest of it is dropped."""


class Lines:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._unfinished: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> Iterator[bytes | LineTooLong]:
        """The lines that the chunk completes, without their ends. Empty ones are left out."""
        *ends, rest = chunk.split(b"\n")
        for piece in ends:
            yield from self._add(piece)
            line = b"".join(self._unfinished).removeprefix(BOM_UTF8).strip()
            self._unfinished, self._size = [], 0
            if line:
                yield line
        yield from self._add(rest)

    def _add(self, piece: bytes) -> Iterator[LineTooLong]:
        was_within, self._size = self._size <= self._max_bytes, self._size + len(piece)
        if self._size <= self._max_bytes:
            self._unfinished.append(piece)
        elif was_within:
            self._unfinished = []
            yield LineTooLong()
