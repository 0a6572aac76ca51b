"""Seals values to their owner, so that any replica can open them and nobody else can use them.

AES-SIV is deterministic: a value sealed twice looks the same, which task ids and stand-ins need.
"""

import base64
from collections.abc import Sequence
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


class Sealer:
    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._ciphers = [AESSIV(HKDF(SHA256(), 64, None, b"customs seal 1").derive(s)) for s in secrets]
        self._digest_keys = [HKDF(SHA256(), 32, None, b"customs place 1").derive(s) for s in secrets]

    def digests(self, value: bytes) -> list[bytes]:
        """A short digest under each key of the ring, the active one first."""
        return [blake2b(value, key=key, digest_size=DIGEST_BYTES).digest() for key in self._digest_keys]

    def seal(self, value: bytes, *context: str) -> str:
        sealed = self._ciphers[0].encrypt(value, [part.encode() for part in context])
        return base64.urlsafe_b64encode(sealed).rstrip(b"=").decode()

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

    def seal_handle(self, kind: str, value: Any) -> str:
        return HANDLE_PREFIX + self._sealer.seal(orjson.dumps(value), kind, self._route, self._owner)

    def open_handle(self, kind: str, handle: Any, status: int = 200) -> Any:
        if not isinstance(handle, str) or not handle.startswith(HANDLE_PREFIX):
            reason = f"this {kind} did not come from the gateway"
            raise Refusal("handle.invalid", reason, status=status, code=INVALID_PARAMS)
        opened = self._sealer.open(handle.removeprefix(HANDLE_PREFIX), kind, self._route, self._owner)
        if opened is None:
            reason = f"this {kind} belongs to another person or server, or has been altered"
            raise Refusal("handle.foreign", reason, status=status, code=INVALID_PARAMS)
        return orjson.loads(opened)

    # A stand-in is not bound to its route, since a pseudonym's use is to carry a value to another server.

    def seal(self, value: bytes, *context: str) -> str:
        return self._sealer.seal(value, *context, self._owner)

    def open(self, sealed: str, *context: str) -> bytes | None:
        return self._sealer.open(sealed, *context, self._owner)

    def digests(self, place: bytes) -> list[bytes]:
        return self._sealer.digests(b"%b %b" % (self._route.encode(), place))
