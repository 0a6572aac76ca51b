"""What a caller asks to have recorded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.identity.secret import Secret
from gateway.inspection.inspector import Inspection, Inspector
from schemas.events import EventKind

_TEXTS = ("method", "target", "reason")


class Report(NamedTuple):
    kind: EventKind
    fields: dict[str, Any]  # of its record
    payload: bytes  # JSON

    def masked(
        self, inspector: Inspector, who: dict[str, str], token: Secret
    ) -> tuple[EventKind, dict[str, Any], Inspection]:
        """The arguments for `Recorder.event`."""
        texts = {name: inspector.excerpt(self.fields[name], token) for name in _TEXTS if name in self.fields}
        return self.kind, self.fields | texts | who, inspector.for_record(self.payload, "result", token)


class Reading(NamedTuple):
    """What a reader made of a request."""

    reports: Sequence[Report]
    reply: bytes  # in the request's own media type
