"""Says, for each frame of a server's reply, what to record and what the caller then gets."""

from dataclasses import replace

import orjson
from msgspec import Struct, structs

from gateway.exchange.listings import Served
from gateway.exchange.received import Received
from gateway.exchange.results import Verdict, judge
from gateway.exchange.values import Cleared
from gateway.identity.secret import Secret
from gateway.inspection.inspector import MAX_SCANNED_CHARACTERS, DeepScan, Inspection
from gateway.protocol import jsontext, sse
from gateway.protocol.messages import Frame
from gateway.refusal import Refusal, UpstreamFault, upstream_fault

MAX_ERROR_CHARACTERS = 200


class Release(Struct, frozen=True):
    verdicts: list[Verdict | Refusal]  # to be recorded, in order
    data: bytes = b""  # for the caller, once they are
    refusal: Refusal | None = None  # set if the reply itself is withheld, which ends the call


def release(
    cleared: Cleared,
    frame: Frame,
    messages: list[Received],
    served: Served,
    credential: Secret,
    deep: DeepScan | None,
) -> Release:
    """Raises an UpstreamFault for a frame that cannot be used; `unusable` then says what follows."""
    if not frame.event and not messages[-1].answers:
        if frame.status < 400 and "error" not in messages[-1].value:
            raise upstream_fault("invalid", "the upstream's reply does not answer this request")
        messages = [*messages[:-1], structs.replace(messages[-1], answers=True)]  # whatever its id
    verdicts = [judge(cleared, message, served, deep) for message in messages]
    if messages and messages[-1].answers and isinstance(withheld := verdicts[-1], Refusal):
        return Release([], refusal=withheld)
    texts = [verdict.inspection.wire for verdict in verdicts if isinstance(verdict, Verdict)]
    is_batch = len(texts) > 1 or (not frame.event and frame.data[:64].lstrip().startswith(b"["))
    data = jsontext.array(texts) if is_batch else b"".join(texts)
    if frame.event:
        dropped, data = _event(frame.event, data, cleared, credential)
        verdicts = [*dropped, *verdicts]
    return Release(verdicts, data)


def unusable(cleared: Cleared, frame: Frame, fault: UpstreamFault, credential: Secret) -> Release:
    """Clients skip an event that they cannot read, and so do we. A body that cannot be read ends the call."""
    if frame.event and not fault.rule.startswith("limit."):
        return Release([replace(fault, decision="modify")])
    if frame.status < 400:
        return Release([], refusal=replace(fault))
    text = " ".join(_excerpt(frame.data.decode(errors="replace"), cleared, credential).split())
    # A 4xx keeps its status: on 404 a client starts a session, on 400 it tries an older revision.
    status = frame.status if frame.status < 500 else 502
    refusal = upstream_fault("error", f"the upstream answered {frame.status}", status=status)
    # The server's words go in the event's body, which can be erased, and not in its permanent reason.
    words = Inspection(b"", b"", orjson.dumps(text))
    attachment = text and f": {text[:MAX_ERROR_CHARACTERS]}"
    return Release([], refusal=replace(refusal, attachment=attachment, withheld=words))


def _excerpt(text: str, cleared: Cleared, credential: Secret) -> str:
    """The server's words outside a message, masked."""
    if cleared.echoes and len(text) <= MAX_SCANNED_CHARACTERS:
        text = cleared.echoes.mask(text)
    return cleared.call.route.inspector.excerpt(text, credential)


def _event(
    event: sse.Event, data: bytes, cleared: Cleared, credential: Secret
) -> tuple[list[Refusal], bytes]:
    """The event with `data` in it, less any id or comment that holds a finding; and a note if one did."""

    def is_clean(raw: bytes) -> bool:
        text = raw.decode(errors="replace")
        return not text or _excerpt(text, cleared, credential) == text

    # A client that loses an id resumes from the one before.
    fields = {key: text for key, text in event.fields.items() if key == b"event" or is_clean(text)}
    whole = fields == event.fields and is_clean(event.asides)
    notes = (
        [] if whole else [Refusal("results.modified", "dropped an event's id or comment", decision="modify")]
    )
    if event.fields.get(b"event", b"") not in (b"message", b""):
        return notes, sse.KEEP_ALIVE  # no client reads an event of another type
    return notes, event.raw if whole and data == event.data else sse.compose(fields, data)
