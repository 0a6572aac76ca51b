"""A tool's definition, parsed once and shared by every route and person that sees the same text."""

import hashlib
import json
import zlib
from contextlib import suppress
from functools import cached_property
from typing import Any

import orjson
from cachetools import LRUCache
from msgspec import Struct

from gateway import threads
from gateway.inspection.output_schema import OutputSchema, admitting_masks
from gateway.inspection.places import naming_arguments
from gateway.inspection.sealing import Sealer
from gateway.protocol import jsontext, mirrors
from gateway.protocol.jsontext import get, parse_tolerantly
from infra.control import ControlState
from schemas.control import Control

MAX_CACHED_BYTES = 32 * 1024 * 1024
MAX_NAME_CHARACTERS = 1000
_OVERHEAD_BYTES = 1024


class Definition:
    """Raises ValueError for a list entry that is not a tool."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        value = parse_tolerantly(raw)
        name = get(value, "name")
        if not isinstance(name, str) or len(name) > MAX_NAME_CHARACTERS:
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
    def served(self) -> bytes:
        """Its text as agents get it, with an output schema that admits masks."""
        with suppress(RecursionError, orjson.JSONEncodeError):
            if (widened := admitting_masks(schema := self.value.get("outputSchema"))) != schema:
                return jsontext.replace(self.raw, {("outputSchema",): orjson.dumps(widened)})
        return self.raw

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """The schema of each argument."""
        properties = get(self.value, "inputSchema", "properties")
        return properties if isinstance(properties, dict) else {}

    @cached_property
    def naming_arguments(self) -> tuple[dict[str, str], set[str]]:
        required = get(self.value, "inputSchema", "required")
        return naming_arguments(self.name, self.inputs, required if isinstance(required, list) else ())

    @cached_property
    def output_schema(self) -> OutputSchema | None:
        schema = get(parse_tolerantly(self.served), "outputSchema")
        try:
            return OutputSchema(schema) if isinstance(schema, dict) else None
        except Exception:  # any fault in the server's schema: a client cannot hold results to it either
            return None

    def as_control(self, sealer: Sealer, *, again: bool = False) -> Control:
        """The message that stores it. It is sealed, since it may be one person's, or hold what is masked."""
        sealed = sealer.seal(zlib.compress(self.raw), "definition", self.digest)
        return (Control.decision if again else Control.first_sight)("definition", self.digest, sealed=sealed)

    @classmethod
    def from_control(cls, control: ControlState, sealer: Sealer, digest: str) -> "Definition | None":
        message = control.get(("definition", digest))
        packed = message and sealer.open(message.data["sealed"], "definition", digest)
        return cls(zlib.decompress(packed)) if packed else None


class KnownTool(Struct, frozen=True):
    """What is known of the tool that a call names, which is nothing if it was never listed."""

    pinned: Definition | None = None  # as agents know it
    live_headers: mirrors.Declared | None = None  # as the server lists it now
    fault: str = ""  # why the server's list could not be fetched

    @property
    def headers(self) -> list[mirrors.Declared]:
        """The mirrored arguments of each definition that a client may know."""
        known = (self.pinned.headers if self.pinned else None, self.live_headers)
        return [declared for declared in known if declared is not None]


NO_TOOL = KnownTool()


class DefinitionCache:
    def __init__(self, control: ControlState) -> None:
        self._control = control
        self._cache: LRUCache[bytes | str, Definition] = LRUCache(
            MAX_CACHED_BYTES, getsizeof=lambda tool: min(len(tool.raw) + _OVERHEAD_BYTES, MAX_CACHED_BYTES)
        )

    async def parsed(self, route: str, texts: list[bytes]) -> list[Definition]:
        """The definitions with these texts, less any that is not a tool."""
        tools = {text: self._cache.get(text) for text in texts}
        if new := [text for text, tool in tools.items() if not tool]:
            for tool in await threads.run(route, sum(map(len, new)), _parse_all, new):
                tools[tool.raw] = self._cache.setdefault(tool.raw, tool)
        return [tool for tool in tools.values() if tool]

    def stored(self, digest: str, sealer: Sealer) -> Definition | None:
        """The definition with this digest in the control state, if it can be opened."""
        if (tool := self._cache.get(digest)) is None and (
            tool := Definition.from_control(self._control, sealer, digest)
        ):
            self._cache[digest] = tool
        return tool


def _parse_all(texts: list[bytes]) -> list[Definition]:
    tools = []
    for text in texts:
        with suppress(ValueError):
            tools.append(Definition(text))
    return tools
