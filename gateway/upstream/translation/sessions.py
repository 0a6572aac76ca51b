"""A legacy caller's session with the gateway itself. Its id holds all that it knows, so it needs no table."""

import os
from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import version as package_version
from typing import Any, Final, NamedTuple

import orjson

from gateway.protocol.jsontext import get
from gateway.protocol.messages import CAPABILITIES_KEY, META, VERSION_KEY
from gateway.protocol.revisions import LEGACY, MODERN

OURSELVES: Final = {"name": "customs", "version": package_version("mcp-customs")}
OUR_META: Final = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, META + "clientInfo": OURSELVES}  # as a client
UNCACHED: Final = {"ttlMs": 0, "cacheScope": "private"}  # in a modern list that the gateway writes
MAY_NEED_INPUT: Final = ("tools/call", "prompts/get", "resources/read")
# What a server may ask of a client, and the capability that each needs.
QUESTIONS: Final = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}

_PREFIX: Final = "customs-session:"
_FEATURES: Final = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}


def translatable(capabilities: Any) -> dict[str, Any]:
    """Those of a client's capabilities that mean the same in both eras."""
    return {
        name: {feature: {} for feature in features if feature in capabilities[name]}
        for name, features in _FEATURES.items()
        if isinstance(get(capabilities, name), dict)
    }


EVERY_CAPABILITY: Final[dict[str, Any]] = {
    name: {feature: {} for feature in features} for name, features in _FEATURES.items()
}


class Session(NamedTuple):
    version: str = LEGACY[0]
    capabilities: Mapping[str, Any] = {}
    nonce: str = ""

    @classmethod
    def begun_by(cls, initialize: Any) -> "Session":
        """From the parameters of a caller's `initialize`."""
        asked = get(initialize, "protocolVersion")
        capabilities = translatable(get(initialize, "capabilities"))
        return cls(asked if asked in LEGACY else LEGACY[0], capabilities, os.urandom(8).hex())

    @property
    def id(self) -> str:
        return _PREFIX + orjson.dumps(tuple(self)).decode()


@lru_cache(maxsize=1024)
def session_of(session_id: str) -> Session | None:
    """None for a server's own session."""
    return Session(*orjson.loads(session_id.removeprefix(_PREFIX))) if is_ours(session_id) else None


def is_ours(session_id: str) -> bool:
    return session_id.startswith(_PREFIX)
