"""The chain format, version 1: links, and the signed statements that vouch for them.

docs/format.md specifies it. The numbers in the docstrings are that page's definitions.
"""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, Final, Literal, NamedTuple, Self

import orjson
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from schemas import events

VERSION: Final = 1
GENESIS: Final = bytes(32)
CHECKPOINT_RECORDS: Final = 1024
DAY_US: Final = 86_400_000_000

_LINK_TAG: Final = b"customs-link-1\n"
_CHAIN_TAG: Final = b"customs-chain-1\n"
_STATEMENT_TAG: Final = b"customs-statement-1\n"
CALL_ID: Final = re.compile(r"[0-9a-f]{32}")

Role = Literal[
    "head",  # the chain has grown to here
    "idle",  # it still ended here at this time
    "final",  # it ends here for good
    "anchor",  # the records up to here have expired; the time is that of the checkpoint that was cut at
]


def link(previous: bytes, chain: bytes, seq: int, digest: bytes) -> bytes:
    """D3. Every part has a fixed length: 32, 16, 8 and 32 bytes."""
    return sha256(b"".join((_LINK_TAG, previous, chain, seq.to_bytes(8), digest))).digest()


def chain_id(source: str, seq: int, digest: bytes) -> str:
    """D2. From the position and digest of the chain's first record."""
    return sha256(b"".join((_CHAIN_TAG, seq.to_bytes(8), digest, source.encode()))).hexdigest()[:32]


class Parts(NamedTuple):
    record: bytes
    body: bytes
    fields: dict[str, Any]  # the record, parsed


def parts(value: bytes) -> Parts:
    """What is chained for a value in the log, whatever it holds.

    A value that is not an event stands in the chain by its digest. Its bytes, never inspected, are not kept.
    """
    try:
        record, body = events.split(value)
        fields = orjson.loads(record)
        if (
            CALL_ID.fullmatch(fields["call"])
            and type(fields["kind"]) is type(fields.get("person", "")) is str
            and type(fields["n"]) is type(fields["time"]) is int
            and fields.get("body") == (sha256(body).hexdigest() if body else None)
            and (body.isascii() or body.decode())
        ):
            return Parts(record, body, fields)
    except (ValueError, KeyError, TypeError):
        pass
    fields = {"v": VERSION, "kind": "unreadable", "sha256": sha256(value).hexdigest(), "size": len(value)}
    return Parts(orjson.dumps(fields), b"", fields)


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw()).hexdigest()[:16]


def public_keys(seeds: Iterable[bytes]) -> list[Ed25519PublicKey]:
    return [Ed25519PrivateKey.from_private_bytes(seed).public_key() for seed in seeds]


class UnknownKey(ValueError):
    """A statement names a key that is not among the trusted ones."""


class Signer:
    def __init__(self, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self._id = key_id(self._key.public_key())

    def sign(self, kind: str, **claims: Any) -> str:
        """D4. One line of JSON."""
        statement = orjson.dumps({"v": VERSION, "type": kind, **claims})
        signature = base64.b64encode(self._key.sign(_STATEMENT_TAG + statement)).decode()
        envelope = {"statement": statement.decode(), "key": self._id, "signature": signature}
        return orjson.dumps(envelope).decode()


class Trust:
    """The public keys whose statements are believed."""

    def __init__(self, keys: Iterable[Ed25519PublicKey]) -> None:
        self._keys = {key_id(key): key for key in keys}

    def open(self, signed: str | bytes, kind: str | None = None) -> dict[str, Any]:
        """The statement's claims. Raises ValueError unless a trusted key signed it."""
        try:
            envelope = orjson.loads(signed)
            if len(envelope) != 3:  # a further field would look signed without being so
                raise ValueError
            statement, name = envelope["statement"].encode(), envelope["key"]
            signature, key = base64.b64decode(envelope["signature"]), self._keys.get(name)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError("it is not a signed statement") from None
        if key is None:
            raise UnknownKey(f"it is signed by key {name!s:.16}, not by {' or '.join(self._keys)}")
        try:
            key.verify(signature, _STATEMENT_TAG + statement)
        except InvalidSignature:
            raise ValueError("its signature is wrong") from None
        claims: dict[str, Any] = orjson.loads(statement)
        if claims["v"] != VERSION:
            raise ValueError(f"its format, {claims['v']}, is newer than this program")
        if kind not in (None, claims["type"]):
            raise ValueError(f"its type is {claims['type']}, not {kind}")
        return claims


@dataclass(frozen=True)
class Checkpoint:
    """D5."""

    chain: str
    source: str
    first: int  # where the chain began
    seq: int
    link: str
    time: int
    role: Role
    chains: Sequence[str]  # every chain that the signer knew of
    signed: str = field(default="", compare=False, repr=False)

    @classmethod
    def issue(cls, signer: Signer, **claims: Any) -> Self:
        return cls(**claims, signed=signer.sign("checkpoint", **claims))

    @classmethod
    def open(cls, signed: str, trust: Trust) -> Self:
        claims = trust.open(signed, "checkpoint")
        return cls(**{name: claims[name] for name in _CHECKPOINT_CLAIMS}, signed=signed)

    def reissue(self, signer: Signer, **changes: Any) -> Self:
        return self.issue(signer, **{name: getattr(self, name) for name in _CHECKPOINT_CLAIMS} | changes)

    @cached_property
    def rank(self) -> tuple[int, bool, int]:
        """Of a chain's checkpoints, the one with the greatest rank says most."""
        return self.seq, self.role == "final", self.time


_CHECKPOINT_CLAIMS: Final = ("chain", "source", "first", "seq", "link", "time", "role", "chains")


class Erasures:
    """D6. The standing rules: a body is erased if its call is named, or began before its person's erasure."""

    def __init__(self) -> None:
        self.signed: set[str] = set()
        self.calls: dict[str, str] = {}
        self.persons: dict[str, tuple[str, str]] = {}  # the first call id that is not covered, and the rule

    def learn(self, signed: str, trust: Trust) -> bool:
        """Whether the rule is new. Raises ValueError unless it is authentic."""
        if signed in self.signed:
            return False
        claims = trust.open(signed, "erasure")
        self.signed.add(signed)
        if person := claims.get("person"):
            rule = (events.id_prefix(claims["time"] + 1000), signed)
            self.persons[person] = max(rule, self.persons.get(person, rule))
        for call in claims.get("calls", ()):
            self.calls[call] = signed
        return True

    def covering(self, call: str, person: str) -> str | None:
        """A signed rule that erases the bodies of this call."""
        if (rule := self.persons.get(person)) and call < rule[0]:
            return rule[1]
        return self.calls.get(call)
