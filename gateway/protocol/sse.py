"""Server-sent events, framed as the WHATWG standard says, wherever the chunks divide."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO

KEEP_ALIVE = b": keep-alive\n\n"
MAX_LINES = 100_000  # of one event
_FIELDS = (b"event", b"id", b"retry")


class EventTooLarge(ValueError):
    """Past the framer's limit in bytes, or past MAX_LINES."""


@dataclass(slots=True)
class Event:
    raw: bytes  # as it arrived, with its blank line
    data: bytes
    fields: dict[bytes, bytes]  # `event`, `id` and `retry`
    asides: bytes  # comments, and fields that clients ignore

    @property
    def is_message(self) -> bool:
        return self.fields.get(b"event", b"") in (b"message", b"") and bool(self.data.strip())


def _lines(text: bytes) -> Iterator[bytes]:
    """As `splitlines(keepends=True)`, which takes several times as long over a long line."""
    for line in BytesIO(text):
        if (cr := line.find(b"\r")) < 0 or line[cr:] == b"\r\n":
            yield line
        else:
            yield from line.splitlines(keepends=True)


def compose(fields: dict[bytes, bytes], data: bytes) -> bytes:
    pieces = []
    for name, value in [*fields.items(), *((b"data", line.rstrip(b"\r\n")) for line in _lines(data))]:
        pieces += [name, b": ", value, b"\n"]
    return b"".join([*pieces, b"\n"])


def message(data: bytes) -> bytes:
    return compose({b"event": b"message"}, data)


class _Draft:
    """An event that is read line by line as it arrives, so that no one step grows with its size."""

    def __init__(self) -> None:
        self.raw, self._data, self._asides = BytesIO(), BytesIO(), BytesIO()
        self._fields: dict[bytes, bytes] = {}
        self._joint = b""

    def read(self, line: bytes) -> None:
        # Relayed first, a line that begins with a byte-order mark would become a field. A comment cannot.
        self.raw.write(b":" + line if line.startswith(BOM_UTF8) else line)
        name, _, value = line.rstrip(b"\r\n").partition(b":")
        if name == b"data":
            self._data.writelines((self._joint, value.removeprefix(b" ")))
            self._joint = b"\n"
            return
        if name not in _FIELDS or name in self._fields:
            self._asides.write(line if name not in _FIELDS else self._fields[name] + b"\n")
        if name in _FIELDS:
            self._fields[name] = value.removeprefix(b" ")

    def finish(self, blank_line: bytes) -> Event:
        self.raw.write(blank_line)
        return Event(self.raw.getvalue(), self._data.getvalue(), self._fields, self._asides.getvalue())


class Framer:
    """Takes chunks and gives whole events. An unfinished last event is never given."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.size = self._lines = 0  # of the unfinished event
        self._draft = _Draft()
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        ends_in_cr = chunk.endswith(b"\r")
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        # A last CR ends its line now. Completing it to CRLF spares our reader from waiting to find out.
        self._after_cr = ends_in_cr
        events = []
        for piece in _lines(chunk + b"\n" if ends_in_cr else chunk):
            self.size += len(piece)
            self._lines += piece.endswith((b"\n", b"\r"))
            if self.size > self._max_bytes or self._lines > MAX_LINES:
                raise EventTooLarge
            self._unfinished.append(piece)
            if not piece.endswith((b"\n", b"\r")):
                break
            line = b"".join(self._unfinished)
            self._unfinished.clear()
            if self._first_line:
                line, self._first_line = line.removeprefix(BOM_UTF8), False
            if line.startswith((b"\n", b"\r")):
                events.append(self._draft.finish(line))
                self._draft, self.size, self._lines = _Draft(), 0, 0
            else:
                self._draft.read(line)
        return events
