"""Secret keys: one ring for each purpose, so that a process can be given only those it needs.

A ring is the file `<purpose>.json`, or the same text in `CUSTOMS_KEYS_<PURPOSE>`. Its first secret makes
new values; all of them open old ones. A note in the data directory says which rings have been used, so that
one which goes missing is never made anew by accident.

Replicas must share their keys. With Kafka, a control ring that was made here is therefore on trial, until the
control topic shows whether other keys came first. That topic also says which other rings are in use.
"""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from infra.files import write_private
from schemas.chain import public_keys
from schemas.config import Config
from schemas.errors import ConfigError, CustomsError

VERSION: Final = 1
SECRET_BYTES: Final = 32
_ON_TRIAL: Final = "on_trial"

Purpose = Literal[
    "seal",  # handles, pseudonyms and pinned definitions
    "control",  # the MAC on control messages
    "fingerprint",  # findings' fingerprints
    "checkpoint",  # Ed25519 seeds that sign checkpoints
    "upstream",  # tokens that the gateway signs for upstreams
    "development",  # development tokens
    "console",  # sign-in links and sessions
]
# With another of these, a replica would spoil what the others read.
ANNOUNCED: Final = frozenset({"seal", "control", "fingerprint", "checkpoint"})
# In the data directory: files that show a ring's use, by the text that they hold.
_TRACES: Final = (
    ("seal", "control/state.jsonl", b'"sealed"'),
    ("control", "control/state.jsonl", b'"mac"'),
    ("checkpoint", "checkpoints/*.json", b'"signature"'),
    *((purpose, "control/state.jsonl", f'["keys","{purpose}"]'.encode()) for purpose in ANNOUNCED),
)


class MissingKey(CustomsError):
    """A ring that has been used is gone. The processors wait for it."""

    exit_code = ConfigError.exit_code


class OtherKeys(ConfigError):
    """The keys that were made here are not those of the other replicas."""


class Keys:
    def __init__(self, config: Config) -> None:
        self.folder, self._data = config.keys_dir or config.data_dir / "keys", config.data_dir
        self.used: set[str] = set()  # the purposes whose rings have been read
        self._has_replicas = bool(config.kafka)

    def ring(self, purpose: Purpose) -> list[bytes]:
        """The secrets as they are stored now, the active one first. The first use makes one."""
        return self._load(purpose)[0]

    def public(self) -> list[Ed25519PublicKey]:
        """Those that verify the record: the ring's, then those whose secrets were lost."""
        return _public(*self._load("checkpoint"))

    def rotate(self, purpose: Purpose) -> None:
        ring, lost = self._load(purpose)
        write_private(self._own_file(purpose), _encode([os.urandom(SECRET_BYTES), *ring], lost))

    def check_lost(self, purpose: Purpose) -> None:
        if (path := self._own_file(purpose)).exists() and not (purpose == "control" and self.on_trial()):
            raise CustomsError(f"{path} is not lost. For a new key, use `customs keys rotate {purpose}`")

    def reset(self, purpose: Purpose) -> None:
        """Replace a lost ring. What lost checkpoint keys signed still verifies, by their public halves."""
        lost = []
        with suppress(FileNotFoundError):
            lost = [bytes.fromhex(key) for key in self._note(purpose).read_text().split()]
        write_private(self._own_file(purpose), _encode([os.urandom(SECRET_BYTES)], lost), replace=False)
        self._load(purpose)
        if purpose == "control":
            self.end_trial()

    def on_trial(self) -> bool:
        """Whether the control ring was made here, and is not yet known to be the log's first."""
        return not os.environ.get(_variable("control")) and _ON_TRIAL.encode() in self._read("control")

    def end_trial(self) -> None:
        with suppress(OSError):  # a read-only copy is tried again at each start
            write_private(self._own_file("control"), _encode(*self._load("control")))

    def _own_file(self, purpose: Purpose) -> Path:
        if os.environ.get(_variable(purpose)):
            raise ConfigError(f"the {purpose} keys come from {_variable(purpose)}; change them there")
        return self.folder / f"{purpose}.json"

    def _note(self, purpose: Purpose) -> Path:
        return self._data / "used-keys" / purpose

    def _load(self, purpose: Purpose) -> tuple[list[bytes], list[bytes]]:
        if text := os.environ.get(_variable(purpose)):
            ring, lost = _decode(text.encode(), _variable(purpose))
        else:
            ring, lost = _decode(self._read(purpose), str(self._own_file(purpose)))
        self.used.add(purpose)
        public = _public(ring, lost) if purpose == "checkpoint" else []
        note, content = self._note(purpose), " ".join(key.public_bytes_raw().hex() for key in public).encode()
        with suppress(OSError):  # a read-only or full disk must not stop a key from being used
            if self._data.is_dir() and not (note.exists() and note.read_bytes() == content):
                write_private(note, content)
        return ring, lost

    def _read(self, purpose: Purpose) -> bytes:
        path = self._own_file(purpose)
        try:
            # The second look is for another process that has just made the ring.
            if not path.exists() and self._was_used(purpose) and not path.exists():
                raise MissingKey(
                    f"{path} is missing, though it has been used. Put it back, or start afresh with "
                    f"`customs keys reset {purpose}`"
                )
            if not path.exists():
                trial = {_ON_TRIAL: True} if purpose == "control" and self._has_replicas else {}
                write_private(path, _encode([os.urandom(SECRET_BYTES)], [], **trial), replace=False)
            return path.read_bytes()
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None

    def _was_used(self, purpose: Purpose) -> bool:
        """The first release left no notes, but what it signed and sealed shows as much."""
        return self._note(purpose).exists() or any(
            mark in path.read_bytes()
            for traced, pattern, mark in _TRACES
            if traced == purpose
            for path in self._data.glob(pattern)
        )


def _public(ring: list[bytes], lost: list[bytes]) -> list[Ed25519PublicKey]:
    return [*public_keys(ring), *map(Ed25519PublicKey.from_public_bytes, lost)]


def _variable(purpose: Purpose) -> str:
    return f"CUSTOMS_KEYS_{purpose.upper()}"


def _encode(ring: list[bytes], lost: list[bytes], **marks: bool) -> bytes:
    stored = {"v": VERSION, "secrets": [base64.b64encode(secret).decode() for secret in ring], **marks}
    return orjson.dumps(stored | ({"lost": [key.hex() for key in lost]} if lost else {}))


def _decode(content: bytes, where: str) -> tuple[list[bytes], list[bytes]]:
    """The secrets, and the public halves of those that were lost."""
    try:
        stored = orjson.loads(content.decode("utf-8-sig"))
        version, ring = stored["v"], [base64.b64decode(secret, validate=True) for secret in stored["secrets"]]
        lost = [bytes.fromhex(key) for key in stored.get("lost", ())]
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{where} is not a Customs key ring") from None
    if version != VERSION:
        raise ConfigError(f"{where} has format {version}, which this version of Customs cannot read")
    if not ring or any(len(key) != SECRET_BYTES for key in (*ring, *lost)):
        raise ConfigError(f"{where} must hold at least one secret, each of {SECRET_BYTES} bytes")
    return ring, lost
