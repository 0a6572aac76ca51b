"""The event format, version 1.

An event is one JSON object, laid out so that its two parts can be sliced out as exact bytes:

    {"record":<record>,\\n"body":<body>}

Neither part holds a raw line feed. The record is permanent and is what the chain hashes. The body can be
erased; the record holds its SHA-256, and the body's salt keeps that digest from confirming a guess.
"""

import itertools
import os
import time
from hashlib import sha256
from typing import Any, Final, Literal, NotRequired, Required

import orjson
from typing_extensions import TypedDict

VERSION: Final = 1
DEFAULT_EVENT_BYTES: Final = 256 * 1024

Decision = Literal["pass", "modify", "redact", "block"]
STRENGTH: Final[dict[Decision, int]] = {"pass": 0, "modify": 1, "redact": 2, "block": 3}

Step = Literal["version", "identity", "authorization", "arguments", "results", "audit"]
Label = Literal["private", "untrusted", "outbound", "destructive"]

Outcome = Literal[
    "not_forwarded",  # the server never saw the call
    "ok",
    "tool_error",  # a result with isError
    "error",  # a JSON-RPC error or an HTTP error status
    "input_required",
    "task",
    "accepted",  # a notification or a posted response
    "cancelled",  # the caller left
    "unreachable",
    "timeout",
    "invalid",  # the reply could not be read, or passed a limit
]

EventKind = Literal[
    # A call. Its events share the call's id and are numbered from 0 in the order they happened.
    "call",  # the request, and the decision to forward or refuse it
    "message",  # a streamed message before the reply
    "close",  # the reply, or how the call ended without one
    "findings",  # findings that did not fit the body of the event before
    # About calls.
    "deep",  # what the deep tier found in the event with the same `call` and `n`
    "classified",  # the deep tier has read `source` from `first` to `last`
    "refusals",  # `count` unauthenticated refusals past the budget, by `route` and `rule`
    "model",  # a model's decision, reported as a span
    # About Customs itself.
    "upstream",  # a request that the gateway made on its own account
    "policy",  # a policy came into force; the body holds its text
    "definition",  # a tool definition was pinned, changed, or found to be poisoned; `rule` says which
    "action",  # an operator approved, quarantined, suspended or triaged; `rule` says which
    "launch",  # a stdio server was started or refused
    "erasure",
    "expiry",  # records were deleted for their age or, with a `rule`, soon will be
    "damage",  # an entry of the spool could not be read, and was set aside
]

MESSAGES: Final = ("call", "message", "close")  # the kinds that carry a call's message

# What reading JSON of the wrong shape raises.
MALFORMED: Final = (ValueError, LookupError, TypeError, AttributeError)


class Record(TypedDict, total=False):
    """The permanent part of an event. `call`, `kind` and `n` together identify the event."""

    v: Required[int]
    call: Required[str]  # 32 hex digits
    kind: Required[EventKind]
    n: Required[int]
    time: Required[int]  # microseconds since the epoch

    # Who. Every event of a call repeats these, so each can be read, exported or erased alone.
    person: str
    issuer: str
    agent: str
    unattended: bool  # no person was present; `person` is who answers for the agent
    person_name: str  # for display; on the first event only
    actors: list[str]  # earlier agents in a chain of delegation; on the first event only

    # What.
    route: str
    server: str
    method: str
    target: str
    protocol_version: str
    server_version: str  # the revision that the server spoke
    trace_id: str
    span_id: str
    parent_id: str  # of a reported span
    labels: list[Label]

    # What Customs decided about this event's message.
    policy_version: str
    decision: Decision
    step: Step  # which of the six decisions refused or changed it
    rule: str  # a stable name for the cause, such as `tool.denied`
    reason: str
    grant: str  # the configuration key that allowed the call
    contained: bool  # on a call that containment judged
    approval: str  # the id of a request for approval: on the calls that it held, its decision, and its call
    approved_by: str  # on the call that then ran
    classes: list[str]
    cleared: list[str]  # the deep tier's classes that this message's reader may see
    shadow_version: str  # a candidate policy, and what it would have done
    shadow_decision: Decision
    shadow_reason: str

    # What the server did. On `close`, and on a `call` that was not forwarded.
    outcome: Outcome
    status: int  # the HTTP status that the caller got
    duration_us: int

    count: int
    source: str
    first: int
    last: int
    detail: dict[str, Any]  # particular to the kinds about Customs itself; never a value from traffic

    body: str  # SHA-256 of the body, in hex; absent when the event has none
    size: int  # bytes in the whole masked payload
    cut: bool  # the body holds only the payload's beginning


class Findings(TypedDict):
    """What one rule found in one payload."""

    cls: str
    rule: str
    action: str
    count: int
    fingerprints: list[str]  # of each distinct value: 16 hex digits
    spans: NotRequired[list[tuple[int, int]]]  # deep findings only: code points of the stored payload


class Body(TypedDict, total=False):
    """The erasable part of an event."""

    salt: str
    payload: str  # the message's text, with every inline finding masked
    findings: list[Findings]
    entitlements: dict[str, list[str]]  # the caller's scopes, groups and roles, for replaying a policy


class Event(TypedDict):
    record: Record
    body: Body | None


_OPEN, _BETWEEN, _CLOSE = b'{"record":', b',\n"body":', b"}"
_DIGEST_AND_FRAMING_BYTES = 160

_process_tag = os.urandom(6).hex()
_calls = itertools.count()


def now() -> int:
    return time.time_ns() // 1000


def id_prefix(time: int) -> str:
    """How the ids of calls made at this time begin, so that ids compare as their times do."""
    return f"{max(0, time) // 1000:012x}"


def new_call_id() -> str:
    """Unique, ordered by time, and cheap to store: neighbours share most of their digits. Not a secret."""
    return f"{time.time_ns() // 1_000_000:012x}{_process_tag}{next(_calls) & 0xFFFFFFFF:08x}"


def new_record(kind: EventKind, fields: dict[str, Any]) -> Record:
    """The record of an event that stands alone."""
    return {"v": VERSION, "call": new_call_id(), "kind": kind, "n": 0, "time": now(), **fields}  # type: ignore[typeddict-item]


def encode(
    record: Record, body: Body | None = None, payload: bytes = b"", limit: int = DEFAULT_EVENT_BYTES
) -> bytes:
    """Complete both parts in place and join them. The payload, already masked, is cut to fit the limit."""
    if body is None:
        return b"".join((_OPEN, orjson.dumps(record), _BETWEEN, b"null", _CLOSE))
    body["salt"] = os.urandom(16).hex()
    record.setdefault("size", len(payload))
    room = len(payload) if len(payload) <= limit else limit - limit // 16
    while True:
        body["payload"] = payload[:room].decode(errors="replace")
        body_bytes = orjson.dumps(body)
        if room < len(payload):
            record["cut"] = True
        # Most events are far too small to need the record measured.
        if len(body_bytes) < limit // 2 or not room:
            break
        allowed = limit - len(orjson.dumps(record)) - _DIGEST_AND_FRAMING_BYTES
        if len(body_bytes) <= allowed:
            break
        room = max(0, room * allowed // len(body_bytes) - limit // 64)
    record["body"] = sha256(body_bytes).hexdigest()
    return b"".join((_OPEN, orjson.dumps(record), _BETWEEN, body_bytes, _CLOSE))


def split(event: bytes) -> tuple[bytes, bytes]:
    """The exact bytes of the record and of the body, which is empty when there is none."""
    head, between, tail = event.partition(_BETWEEN)
    if not (between and head.startswith(_OPEN) and tail.endswith(_CLOSE)):
        raise ValueError("not an event")
    return head[len(_OPEN) :], b"" if tail == b"null}" else tail[:-1]
