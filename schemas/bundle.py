"""What a verifier reads, and the lines of an export that carry it. docs/format.md specifies them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Any, Literal, NamedTuple, Self

import orjson

from schemas.chain import Checkpoint, Signer, Trust
from schemas.errors import CustomsError

# An event of 900,000 bytes, each of which JSON may escape as six.
MAX_LINE_BYTES = 8 * 1024 * 1024

DamageKind = Literal[
    "edited record",  # a record's bytes do not give its link
    "edited column",  # a table that queries read differs from the records
    "edited body",  # a body is not the one that its record names
    "removed body",  # a body is gone with no erasure
    "deleted record",  # a position is empty
    "reordered records",  # a position holds another's record
    "cut tail",  # the chain ends before a checkpoint
    "unsigned record",  # still past the last checkpoint after 15 s: added, or the processors stopped
    "missing chain",  # a checkpoint lists a chain that is not there
    "false expiry",  # a chain's beginning is gone, and no anchor old enough stands for it
    "rewritten chain",  # the links fit each other, but not a checkpoint
    "wrong key",  # a statement was not signed by a trusted key
    "bad signature",  # a statement does not match its signature
    "malformed bundle",  # an export does not follow the format
]


class Damage(CustomsError):
    """The evidence is not what was signed."""

    def __init__(
        self, kind: DamageKind, problem: str, chain: str = "", seq: int | None = None, call: str = ""
    ) -> None:
        self.kind, self.chain, self.seq, self.call = kind, chain, seq, call
        place = [chain and f"chain {chain}", "" if seq is None else f"seq {seq}", call and f"call {call}"]
        super().__init__(": ".join(filter(None, (kind, ", ".join(filter(None, place)), problem))))


class Link(NamedTuple):
    """One position of a chain, as a store or a bundle claims it to be."""

    chain: str
    seq: int
    hash: bytes  # empty when the record is withheld
    record: bytes  # empty when it is withheld
    digest: bytes  # of the record
    body_digest: bytes  # of the body that is there; empty when none is
    columns: tuple[bytes, bytes, bytes] | None = None  # the store's call_id, kind and person


@dataclass(frozen=True)
class Header:
    """The signed first line of a bundle: what was asked for, and what must follow."""

    time: int
    since: int | None
    until: int | None
    person: str | None
    bodies: bool
    # For each: its `source`; `end`, its last position here; `records`, how many are shown in full; and,
    # unless the bundle is for one person, `from`, the position of the first of those.
    chains: dict[str, dict[str, Any]]

    def line(self, signer: Signer) -> bytes:
        return signer.sign("bundle", **asdict(self)).encode()

    @classmethod
    def open(cls, line: bytes, trust: Trust) -> Self:
        claims = trust.open(line, "bundle")
        return cls(**{name: claims[name] for name in cls.__dataclass_fields__})


def record_line(chain: str, seq: int, link: bytes, record: bytes, body: bytes) -> bytes:
    # Bytes that are not UTF-8 are damage, and stay damage.
    line = {"chain": chain, "seq": seq, "hash": link.hex(), "record": record.decode(errors="replace")}
    return orjson.dumps({**line, "body": body.decode(errors="replace")} if body else line)


def digest_line(chain: str, seq: int, record: bytes) -> bytes:
    return orjson.dumps({"chain": chain, "seq": seq, "digest": sha256(record).hexdigest()})


def read_link(line: dict[str, Any]) -> Link:
    """Raises one of `events.MALFORMED`."""
    chain, seq = line["chain"], line["seq"]
    if type(chain) is not str or type(seq) is not int or not 0 <= seq < 2**64:
        raise ValueError
    if "digest" in line and line.keys() == {"chain", "seq", "digest"}:
        return Link(chain, seq, b"", b"", bytes.fromhex(line["digest"]), b"")
    # Anything else on the line would look verified without being so.
    if len(line) != 4 + ("body" in line):
        raise ValueError
    record = line["record"].encode()
    body = sha256(line["body"].encode()).digest() if "body" in line else b""
    return Link(chain, seq, bytes.fromhex(line["hash"]), record, sha256(record).digest(), body)


Items = Iterator[Link | Checkpoint]
