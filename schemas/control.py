"""Control messages, version 1: decisions that every replica must learn.

The control state holds, for each subject, the authentic message with the highest version.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import orjson

from schemas import events

VERSION: Final = 1

# A subject is one of these, followed by what it applies to.
SubjectKind = Literal[
    "definition",  # digest; data: {"sealed": the tool definition, compressed and sealed}
    "pin",  # route, tool, person ("" for everyone); data: {"digest": the definition that agents get}
    "seen",  # route, tool, person; data: {"digest": one on offer, "state": why, or withdrawn}
    "quarantine",  # route, tool; data: {"active": bool, "reason": str}
    "suspension",  # agent; data: {"active": bool, "reason": str}, and an operator's "by" and "time"
    "person_suspension",  # person; data: as for an agent's
    "imitation",  # two tools, each as route/digest, whose likeness has been reported
    "erasure",  # the erasure's id
    "keys",  # a purpose whose ring is in use, so that no other replica makes one
]
Subject = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Control:
    subject: Subject
    version: int
    data: dict[str, Any]

    @classmethod
    def decision(cls, kind: SubjectKind, *about: str, **data: Any) -> "Control":
        """Replaces whatever came before it."""
        return cls((kind, *about), events.now(), data)

    @classmethod
    def first_sight(cls, kind: SubjectKind, *about: str, **data: Any) -> "Control":
        """Yields to any decision, and to any earlier first sight: its version is the time, negated."""
        return cls((kind, *about), -events.now(), data)

    @property
    def key(self) -> str:
        """Each first sight has a key of its own, so that compaction cannot let it displace a pin."""
        return orjson.dumps([*self.subject, min(self.version, 0)]).decode()

    def encode(self, secrets: Sequence[bytes]) -> bytes:
        message = {"v": VERSION, "subject": self.subject, "version": self.version, "data": self.data}
        return orjson.dumps({**message, "mac": _mac(secrets[0], message)})

    @classmethod
    def decode(cls, value: bytes, secrets: Sequence[bytes]) -> "Control":
        """Raises ValueError for anything that a holder of a control key did not write."""
        message = orjson.loads(value)
        if not isinstance(message, dict):
            raise ValueError("not a control message")
        mac = str(message.pop("mac", "")).encode()
        try:
            authentic = any(hmac.compare_digest(mac, _mac(secret, message).encode()) for secret in secrets)
        except TypeError:  # nested too deeply to serialize
            authentic = False
        if not authentic:
            raise ValueError("its MAC is wrong")
        if message["v"] != VERSION:
            raise ValueError(f"its format, {message['v']}, is newer than this program")
        return cls(tuple(message["subject"]), message["version"], message["data"])


def _mac(secret: bytes, message: dict[str, Any]) -> str:
    return hmac.digest(secret, orjson.dumps(message, option=orjson.OPT_SORT_KEYS), "sha256").hex()
