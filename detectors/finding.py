"""What a detector reports, and the keyed digest that stands for it in the record."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from typing import Literal

from msgspec import Struct

MessageKind = Literal["result", "arguments", "description"]

_FINGERPRINT_BYTES = 8
_PUNCTUATION = b" \t\r\n-.()+/"
_IBAN = re.compile(rb"[a-z]{2}\d\d[a-z\d]{11,30}\Z")
_IPV4 = re.compile(rb"(?:\d{1,3}\.){3}\d{1,3}\Z")


class Finding(Struct, frozen=True, gc=False):
    """A span of a message. It splits no escape or character, and stays inside one string or number."""

    cls: str
    rule: str
    start: int
    end: int
    value: str  # as a reader sees it
    bare: bool = False  # a JSON number, not text in a string
    depth: int = 0  # of a bare number: how many strings enclose it
    inner: "Finding | None" = None  # the span is Base64; this is the finding in its text, as a JSON string
    sample: bool = False  # a credential that opens nothing, such as a vendor's documented example

    def __repr__(self) -> str:
        """Without the value, which must reach no log or traceback."""
        return f"Finding({self.rule}, {self.start}, {self.end})"


class TooManyFindings(Exception):
    """A message holds more findings, or more near misses, than the scanner's limit."""


@lru_cache(maxsize=16)
def _keyed(key: bytes) -> blake2b:
    return blake2b(key=key, digest_size=_FINGERPRINT_BYTES)


def fingerprints(key: bytes, values: Iterable[str]) -> list[str]:
    """A keyed digest of each value, in 16 hex digits. Letter case, spacing and grouping do not change it."""
    fresh, digests = _keyed(key).copy, []
    for value in values:
        if value.isascii():
            normal = value.encode().lower()
        else:
            normal = unicodedata.normalize("NFKC", value).casefold().encode(errors="surrogatepass")
        if "@" in value and " " not in value:
            normal = normal.strip()
        elif (ungrouped := normal.translate(None, _PUNCTUATION)).isdigit() and len(ungrouped) >= 7:
            # Without its dots, one IP address would equal another.
            normal = normal if "." in value and _IPV4.match(normal) else ungrouped
        else:
            normal = ungrouped if _IBAN.match(ungrouped) else b" ".join(normal.split())
        digest = fresh()
        digest.update(normal)
        digests.append(digest.hexdigest())
    return digests


def fingerprint(key: bytes, value: str) -> str:
    return fingerprints(key, (value,))[0]
