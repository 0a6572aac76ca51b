"""The first decision: is this a revision that the route serves, and do its headers tell the truth?"""

from collections.abc import Mapping
from typing import Final

from gateway.protocol import mirrors
from gateway.protocol.messages import (
    CAPABILITIES_KEY,
    END_SESSION,
    RESPONSE,
    STREAM,
    TARGETS,
    VERSION_KEY,
    Message,
    check_envelope,
)
from gateway.refusal import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    Refusal,
    bad_request,
)

MODERN: Final = "2026-07-28"
LEGACY: Final = ("2025-11-25", "2025-06-18", "2025-03-26")
OLDEST: Final = "2024-11-05"  # which servers may speak, and callers may not
KNOWN_VERSIONS: Final = frozenset({MODERN, *LEGACY, OLDEST})
MAX_TARGET_CHARACTERS: Final = 64 * 1024

_EVERY_ERA = {
    "tools/list",
    "tools/call",
    "prompts/list",
    "prompts/get",
    "resources/list",
    "resources/templates/list",
    "resources/read",
    "completion/complete",
    "tasks/get",
    "tasks/cancel",
    "notifications/cancelled",
}
MODERN_METHODS: Final = frozenset({*_EVERY_ERA, "server/discover", "subscriptions/listen", "tasks/update"})
LEGACY_METHODS: Final = frozenset(
    {*_EVERY_ERA, RESPONSE, STREAM, END_SESSION, "initialize", "ping", "logging/setLevel"}
    | {"resources/subscribe", "resources/unsubscribe", "tasks/result", "tasks/list"}
    | {f"notifications/{name}" for name in ("initialized", "progress", "roots/list_changed", "tasks/status")}
)


def served(legacy: bool) -> tuple[str, ...]:
    return (MODERN, *LEGACY) if legacy else (MODERN,)


def declared(message: Message, headers: Mapping[str, str]) -> str:
    """The revision that the request claims, served or not. `headers` has names in lower case."""
    asked = message.params.get("protocolVersion") if message.method == "initialize" else None
    version = headers.get("mcp-protocol-version") or message.meta.get(VERSION_KEY) or asked
    return version if isinstance(version, str) else ""


def check(message: Message, headers: Mapping[str, str], legacy: bool) -> bool:
    """Returns whether the request is modern."""
    header, in_body = headers.get("mcp-protocol-version"), message.meta.get(VERSION_KEY)
    if message.raw:
        check_envelope(message)
    else:
        _check_bodiless(message, headers, legacy)
    if header != MODERN:
        _check_older(message, header, legacy)
    elif message.method == RESPONSE:
        raise bad_request("request.invalid", f"in {MODERN}, clients send no responses")
    elif message.id is not None and (in_body is None or CAPABILITIES_KEY not in message.meta):
        reason = f"params._meta must hold {VERSION_KEY} and {CAPABILITIES_KEY}"
        raise bad_request("request.meta", reason, INVALID_PARAMS)
    if in_body is not None and in_body != header:
        raise mirrors.mismatch("the MCP-Protocol-Version header does not match the version in params._meta")
    _check_mirrors(message, headers, required=header == MODERN and message.id is not None)
    return header == MODERN


def check_method(message: Message, modern: bool, extra: list[str]) -> None:
    method = message.method
    if method not in (MODERN_METHODS if modern else LEGACY_METHODS) and method not in extra:
        reason = f"the method {method} is not served. A route names further ones under `methods`"
        # To a legacy client, 404 means that its session has ended.
        status = 404 if modern else 200 if message.id is not None else 400
        raise Refusal("method.unknown", reason, status=status, code=METHOD_NOT_FOUND)
    if len(message.target) > MAX_TARGET_CHARACTERS:
        reason = f"a name or URI may have at most {MAX_TARGET_CHARACTERS} characters"
        raise bad_request("limit.target", reason, INVALID_PARAMS)
    if (method in TARGETS or method == "completion/complete") and not message.target:
        reason = f"{method} needs params.{TARGETS.get(method, 'ref')}"
        raise Refusal("request.invalid", reason, status=400 if modern else 200, code=INVALID_PARAMS)


def _check_bodiless(message: Message, headers: Mapping[str, str], legacy: bool) -> None:
    version = headers.get("mcp-protocol-version")
    if message.method == STREAM and not version and "mcp-session-id" not in headers:
        rule, reason = "version.http_sse", "the HTTP+SSE transport of 2024-11-05 is not served"
    elif not legacy or version == MODERN or message.method not in (STREAM, END_SESSION):
        rule, reason = "request.http_method", f"{message.method} is not served here"
    else:
        return
    reason += f"; POST a request of revision {', '.join(served(legacy))}"
    raise Refusal(rule, reason, status=405, code=INVALID_REQUEST, headers={"Allow": "POST"})


def _check_older(message: Message, header: str | None, legacy: bool) -> None:
    asked = header or declared(message, {})
    # `initialize` only proposes a revision, and a server answers a later one with its own.
    if legacy and (header in LEGACY or (header is None and (not asked or asked >= LEGACY[-1]))):
        return
    supported = served(legacy and VERSION_KEY not in message.meta)  # a legacy revision has no place in _meta
    reason = f"revision {asked} is not served" if asked else "the MCP-Protocol-Version header is missing"
    rule, code = "version.unsupported" if asked else "version.missing", UNSUPPORTED_VERSION
    if header is None and VERSION_KEY in message.meta:
        rule, code, reason = "version.missing", HEADER_MISMATCH, "the MCP-Protocol-Version header is missing"
    reason += f"; use {', '.join(supported)}"
    if not legacy and asked in ("", *LEGACY):
        reason += ". For older clients, set `legacy: true` on the route or endpoint"
    raise Refusal(rule, reason, status=400, code=code, data={"supported": supported, "requested": asked})


def _check_mirrors(message: Message, headers: Mapping[str, str], required: bool) -> None:
    method, name = headers.get("mcp-method"), headers.get("mcp-name")
    if method != message.method and (required or method is not None):
        raise mirrors.mismatch(f"the Mcp-Method header {_fault(method)} the body's method")
    key = TARGETS.get(message.method)
    if key is None or (name is None and not (required and message.method in MODERN_METHODS)):
        return
    if (name and mirrors.decode("Mcp-Name", name)) != message.params.get(key):
        raise mirrors.mismatch(f"the Mcp-Name header {_fault(name)} the body's params.{key}")


def _fault(header: str | None) -> str:
    return "is missing; it must equal" if header is None else "does not match"
