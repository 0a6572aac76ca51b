"""Seals values to their owner, so that any replica can open them and nobody else can use them.

AES-SIV is deterministic: a value sealed twice looks the same, which task ids and stand-ins need.
"""

import base64
from binascii import b2a_base64
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gateway.refusal import INVALID_PARAMS, Refusal

HANDLE_PREFIX = "customs1."
DIGEST_BYTES = 4  # keyed, and only ever compared inside the gateway, so each guess is a recorded refusal

_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class Sealer:
    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._ciphers = [AESSIV(HKDF(SHA256(), 64, None, b"customs seal 1").derive(s)) for s in secrets]
        self._digest_keys = [HKDF(SHA256(), 32, None, b"customs place 1").derive(s) for s in secrets]

    def digests(self, value: bytes) -> list[bytes]:
        """A short digest under each key of the ring, the active one first."""
        return [blake2b(value, key=key, digest_size=DIGEST_BYTES).digest() for key in self._digest_keys]

    def sealing(self, *context: str) -> Callable[[bytes], bytes]:
        """A function that seals values in this context, each as URL-safe Base64 without padding."""
        encrypt, associated = self._ciphers[0].encrypt, list(map(str.encode, context))
        return lambda value: b2a_base64(encrypt(value, associated)).translate(_URL_SAFE, b"=\n")

    def seal(self, value: bytes, *context: str) -> str:
        return self.sealing(*context)(value).decode()

    def open(self, sealed: str, *context: str) -> bytes | None:
        """None unless it was sealed in this very context, under a key that is still in the ring."""
        for cipher in self._ciphers:
            try:
                return cipher.decrypt(base64.urlsafe_b64decode(sealed + "=="), [p.encode() for p in context])
            except (InvalidTag, ValueError):
                continue
        return None


class Seals:
    """One person's sealed values on one route."""

    def __init__(self, sealer: Sealer, owner: str, route: str) -> None:
        self._sealer, self._owner, self._route = sealer, owner, route
        self.handles: set[str] = set()  # those that were made or opened here, and so are known to be ours

    def seal_handle(self, kind: str, value: Any) -> str:
        handle = HANDLE_PREFIX + self._sealer.seal(orjson.dumps(value), kind, self._route, self._owner)
        self.handles.add(handle)
        return handle

    def open_handle(self, kind: str, handle: Any, status: int = 200) -> Any:
        if not isinstance(handle, str) or not handle.startswith(HANDLE_PREFIX):
            reason = f"this {kind} did not come from the gateway"
            raise Refusal("handle.invalid", reason, status=status, code=INVALID_PARAMS)
        opened = self._sealer.open(handle.removeprefix(HANDLE_PREFIX), kind, self._route, self._owner)
        if opened is None:
            reason = f"this {kind} belongs to another person or server, or has been altered"
            raise Refusal("handle.foreign", reason, status=status, code=INVALID_PARAMS)
        self.handles.add(handle)
        return orjson.loads(opened)

    # A stand-in is not bound to its route, since a pseudonym's use is to carry a value to another server.

    def sealing(self, *context: str) -> Callable[[bytes], bytes]:
        return self._sealer.sealing(*context, self._owner)

    def open(self, sealed: str, *context: str) -> bytes | None:
        return self._sealer.open(sealed, *context, self._owner)

    def digests(self, place: bytes) -> list[bytes]:
        return self._sealer.digests(b"%b %b" % (self._route.encode(), place))
