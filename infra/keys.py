"""Secret keys: one ring for each purpose, so that a process can be given only those it needs.

A ring is the file `<purpose>.json`, or the same text in `CUSTOMS_KEYS_<PURPOSE>`. Its first secret makes
new values; all of them open old ones.
"""

import base64
import os
from typing import Final, Literal

import orjson

from infra.files import write_private
from schemas.config import Config
from schemas.errors import ConfigError

VERSION: Final = 1
SECRET_BYTES: Final = 32

Purpose = Literal[
    "seal",  # handles, pseudonyms and pinned definitions
    "control",  # the MAC on control messages
    "fingerprint",  # findings' fingerprints
    "checkpoint",  # Ed25519 seeds that sign checkpoints
    "upstream",  # tokens that the gateway signs for upstreams
    "development",  # development tokens
    "console",  # sign-in links and sessions
]


class Keys:
    def __init__(self, config: Config) -> None:
        self.folder = config.keys_dir or config.data_dir / "keys"

    def ring(self, purpose: Purpose) -> list[bytes]:
        """The secrets as they are stored now, the active one first. The first use makes one."""
        variable, path = _variable(purpose), self.folder / f"{purpose}.json"
        if text := os.environ.get(variable):
            return _decode(text.encode(), variable)
        try:
            if not path.exists():
                write_private(path, _encode([os.urandom(SECRET_BYTES)]), replace=False)
            return _decode(path.read_bytes(), str(path))
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None

    def rotate(self, purpose: Purpose) -> None:
        if os.environ.get(_variable(purpose)):
            raise ConfigError(f"the {purpose} keys come from {_variable(purpose)}; change them there")
        ring = [os.urandom(SECRET_BYTES), *self.ring(purpose)]
        write_private(self.folder / f"{purpose}.json", _encode(ring))


def _variable(purpose: Purpose) -> str:
    return f"CUSTOMS_KEYS_{purpose.upper()}"


def _encode(ring: list[bytes]) -> bytes:
    return orjson.dumps({"v": VERSION, "secrets": [base64.b64encode(secret).decode() for secret in ring]})


def _decode(content: bytes, where: str) -> list[bytes]:
    try:
        stored = orjson.loads(content.decode("utf-8-sig"))
        version, ring = stored["v"], [base64.b64decode(secret, validate=True) for secret in stored["secrets"]]
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{where} is not a Customs key ring") from None
    if version != VERSION:
        raise ConfigError(f"{where} has format {version}, which this version of Customs cannot read")
    if not ring or any(len(secret) != SECRET_BYTES for secret in ring):
        raise ConfigError(f"{where} must hold at least one secret, each of {SECRET_BYTES} bytes")
    return ring
