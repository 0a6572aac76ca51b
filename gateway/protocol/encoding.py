"""Undoes a body's Content-Encoding a little at a time, so that a small body cannot grow huge unseen."""

import zlib
from collections.abc import Callable

PIECE_BYTES = 64 * 1024
MAX_MEMBERS = 1000  # of a gzip body; an empty one costs time, and counts towards no size

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

# Gives the next piece of a body that has arrived, or nothing.
Take = Callable[[], bytes]


class Undecodable(Exception):
    pass


def decoded(take: Take, encoding: str) -> Take:
    """The same body, decompressed. Both this and what it returns may raise Undecodable."""
    if (encoding := encoding.lower()) == "identity":
        return take
    if encoding not in ("gzip", "deflate"):
        raise Undecodable
    inflater, members = zlib.decompressobj(_GZIP_OR_ZLIB), 1

    def take_inflated() -> bytes:
        nonlocal inflater, members
        while True:
            packed = inflater.unused_data or inflater.unconsumed_tail or take()
            if inflater.eof and packed:  # gzip allows one member after another
                if (members := members + 1) > MAX_MEMBERS:
                    raise Undecodable
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = inflater.decompress(packed, PIECE_BYTES)
            except zlib.error:
                raise Undecodable from None
            if piece or not packed:
                return piece

    return take_inflated
