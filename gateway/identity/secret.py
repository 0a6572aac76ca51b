"""A secret that the gateway itself knows: a caller's token or an upstream's credential.

It may be opaque, and look like nothing that a detector finds.
"""

import re

from detectors import marker
from detectors.decoding import DecodedMessage

# A shorter one would match ordinary text by chance.
MIN_SECRET_BYTES = 8

_UNESCAPED = re.compile(rb"[A-Za-z0-9_-]*")


class Secret:
    __slots__ = ("_clue", "_text")

    def __init__(self, header: str = "") -> None:
        """From the value of a header that carries it, with or without a scheme."""
        text = header.strip().rpartition(" ")[2].encode(errors="replace")
        self._text = text if len(text) >= MIN_SECRET_BYTES else b""
        # JSON writers and URLs escape punctuation, so the longest stretch without any is what to look for.
        self._clue: bytes = max(_UNESCAPED.findall(self._text), key=len)

    def scrub(self, raw: bytes) -> bytes:
        """With a marker in its place, however its punctuation is escaped; else the very same object."""
        if not self._text or self._clue not in raw:
            return raw
        view, pieces, done = DecodedMessage(raw), [], 0
        for match in re.finditer(re.escape(DecodedMessage(self._text).text), view.text):
            start, end = view.raw_span(*match.span())
            pieces += [raw[done:start], marker("secret").encode()]
            done = end
        return b"".join([*pieces, raw[done:]]) if pieces else raw

    def scrub_text(self, text: str) -> str:
        return self.scrub(text.encode(errors="replace")).decode()


NO_SECRET = Secret()
