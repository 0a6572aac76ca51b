"""Secrets that the gateway itself knows: a caller's token or a server's credential.

They may be opaque, and look like nothing that a detector finds.
"""

import base64
import re
from collections.abc import Iterable

from detectors import marker
from detectors.decoding import NEEDS_DECODING, DecodedMessage
from detectors.masking import escaped
from detectors.patterns import occurring

# A shorter one would match ordinary text by chance.
MIN_SECRET_BYTES = 8
REMEMBERED_RENEWALS = 3

_BLOB_KEY = b'"blob"'
_BLOB = re.compile(rb'("blob"\s*:\s*")((?:[\w+/=-]++|\\[/nr])++)')


class Secret:
    """Takes known secrets out of a message, however they are escaped or encoded in it."""

    __slots__ = ("_plain", "_texts")

    def __init__(self, *headers: str) -> None:
        """From the values of the headers that carry them, with or without a scheme."""
        texts = (header.strip().rpartition(" ")[2] for header in headers)
        self._texts = [text for text in dict.fromkeys(texts) if len(text) >= MIN_SECRET_BYTES]
        self._plain = [DecodedMessage(text.encode(errors="replace")).text for text in self._texts]

    def including(self, values: Iterable[str]) -> "Secret":
        """This secret and some more, which are taken whole, however short."""
        wider = Secret()
        spellings = dict.fromkeys(escaped(text, depth) for text in values for depth in (2, 1))
        wider._plain = [*self._plain, *(DecodedMessage(each).text for each in spellings)]
        return wider

    def renewed(self, header: str) -> "Secret":
        """The secret that replaces this one, which still knows the last few."""
        return Secret(header, *self._texts[:REMEMBERED_RENEWALS])

    def include(self, other: "Secret") -> None:
        """From now on, also takes out a secret that has replaced this one in the middle of a call."""
        self._texts, self._plain = self._texts + other._texts, self._plain + other._plain

    def scrub(self, raw: bytes) -> bytes:
        """The message with a marker in place of each secret; the very same object if it holds none."""
        if not self._plain:
            return raw
        signs = occurring(raw, NEEDS_DECODING, _BLOB_KEY)
        if NEEDS_DECODING in signs or any(map(raw.__contains__, self._plain)):
            for plain in self._plain:
                raw = _without(plain, raw)
        if _BLOB_KEY in signs and (scrubbed := _BLOB.sub(self._scrub_blob, raw)) != raw:
            return scrubbed
        return raw

    def _scrub_blob(self, blob: re.Match[bytes]) -> bytes:
        try:
            data = base64.b64decode(re.sub(rb"\\[nr]?", b"", blob[2]) + b"==", altchars=b"-_")
        except ValueError:
            return blob[0]
        if not any(plain in data for plain in self._plain):
            return blob[0]
        return blob[1] + base64.b64encode(self.scrub(data))


def _without(secret: bytes, raw: bytes) -> bytes:
    decoded, pieces, done = DecodedMessage(raw), [], 0
    for match in re.finditer(re.escape(secret), decoded.text) if secret in decoded.text else ():
        start, end = decoded.raw_span(*match.span())
        pieces += [raw[done:start], marker("secret").encode()]
        done = end
    return b"".join([*pieces, raw[done:]]) if pieces else raw
