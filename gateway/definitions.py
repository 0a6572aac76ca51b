"""A tool's definition, examined once."""

import hashlib
import json
import zlib
from functools import cached_property
from typing import Any

from gateway.output_schema import OutputSchema
from gateway.protocol import mirrors
from gateway.protocol.jsontext import get, parse_tolerantly
from gateway.sealing import Sealer
from infra.control import ControlState
from schemas.control import Control


class Definition:
    """Raises ValueError for a list entry that is not a tool."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        value = parse_tolerantly(raw)
        name = get(value, "name")
        if not isinstance(name, str):
            raise ValueError("a tool needs a name")
        self.name = name.encode(errors="replace").decode()
        try:
            # Key order, spacing and escapes are not changes.
            self.digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
            self.headers = mirrors.declared_by(value.get("inputSchema"))
        except RecursionError:
            raise ValueError("a tool is nested too deeply") from None

    @property
    def value(self) -> dict[str, Any]:
        return dict(parse_tolerantly(self.raw))

    @cached_property
    def output_schema(self) -> OutputSchema | None:
        schema = self.value.get("outputSchema")
        try:
            return OutputSchema(schema) if isinstance(schema, dict) else None
        except Exception:  # any fault in the server's schema: a client cannot hold results to it either
            return None

    def as_control(self, sealer: Sealer) -> Control:
        """Sealed, since a definition may hold what the detectors would mask, or be one person's."""
        sealed = sealer.seal(zlib.compress(self.raw), "definition", self.digest)
        return Control.first_sight("definition", self.digest, sealed=sealed)

    @classmethod
    def from_control(cls, control: ControlState, sealer: Sealer, digest: str) -> "Definition | None":
        message = control.get(("definition", digest))
        packed = message and sealer.open(message.data["sealed"], "definition", digest)
        return cls(zlib.decompress(packed)) if packed else None
