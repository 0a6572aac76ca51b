"""Server-sent events, framed as the WHATWG standard says, wherever the chunks divide."""

from dataclasses import dataclass, field

KEEP_ALIVE = b": keep-alive\n\n"
_BOM = b"\xef\xbb\xbf"


class EventTooLarge(ValueError):
    pass


@dataclass(slots=True)
class Event:
    raw: bytes = b""  # as it arrived, with its blank line
    data: bytes = b""
    fields: dict[bytes, bytes] = field(default_factory=dict)  # `event`, `id` and `retry`
    asides: list[bytes] = field(default_factory=list)  # comments, and fields that clients ignore

    @property
    def is_message(self) -> bool:
        return self.fields.get(b"event", b"") in (b"message", b"") and bool(self.data.strip())

    def carrying(self, data: bytes) -> bytes:
        """This event with other data, and without its asides."""
        lines = [*self.fields.items(), *((b"data", line) for line in data.splitlines())]
        return b"".join(b"%b: %b\n" % line for line in lines) + b"\n"


def message(data: bytes) -> bytes:
    return Event(fields={b"event": b"message"}).carrying(data)


class Framer:
    """Takes chunks and gives whole events. An unfinished last event is never given."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._lines: list[bytes] = []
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
        for piece in (chunk + b"\n" if ends_in_cr else chunk).splitlines(keepends=True):
            self._size += len(piece)
            if self._size > self._max_bytes:
                raise EventTooLarge
            self._unfinished.append(piece)
            if not piece.endswith((b"\n", b"\r")):
                break
            line = b"".join(self._unfinished)
            self._unfinished.clear()
            if self._first_line:
                line, self._first_line = line.removeprefix(_BOM), False
            self._lines.append(line)
            if line.startswith((b"\n", b"\r")):
                events.append(_parse(self._lines))
                self._lines, self._size = [], 0
        return events


def _parse(lines: list[bytes]) -> Event:
    # Relayed first, a line that begins with a byte-order mark would become a field. A comment cannot.
    event, data = Event(b":" * lines[0].startswith(_BOM) + b"".join(lines)), []
    for line in lines[:-1]:
        name, _, value = line.rstrip(b"\r\n").partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            data.append(value)
        elif name in (b"event", b"id", b"retry") and name not in event.fields:
            event.fields[name] = value
        else:
            if name in event.fields:
                event.fields[name] = value
            event.asides.append(line)
    event.data = b"\n".join(data)
    return event
