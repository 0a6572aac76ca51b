"""The parts of a message that no model reads, and that must reach the other side exactly."""

import re
from collections.abc import Collection
from typing import Any

from detectors import Finding
from gateway.inspection.sealing import HANDLE_PREFIX
from gateway.protocol import jsontext
from gateway.protocol.jsontext import Path, get
from gateway.protocol.messages import META

# Values that the peer must get back exactly, and that no model reads: in any message, and by method.
_OPAQUE: tuple[Path, ...] = (
    ("id",),
    ("params", "_meta", "progressToken"),
    ("params", "_meta", META + "subscriptionId"),
)
_OPAQUE_PARAMETER = {"list": "cursor", "cancelled": "requestId", "progress": "progressToken"}
_MODEL_READS = frozenset({"content", "structuredContent", "contents", "messages"})
_SHORT_OPAQUE = 1024
_HOLDS_NO_MEDIA = frozenset({"structuredContent", "arguments", "_meta", "tools", "resources"})
_HANDLE = re.compile(re.escape(HANDLE_PREFIX).encode() + rb"[\w-]++")
_BASE64 = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/=\r\n]*")
_URL = re.compile(r"https?://\S+")


def media_in(message: dict[str, Any]) -> dict[Path, str]:
    """The Base64 of each image, sound and binary resource among the protocol's own blocks."""
    media: dict[Path, str] = {}
    blocks: list[tuple[Path, dict[str, Any]]] = [((), message)]
    for path, block in blocks:  # which grows as it is read
        for key, item in block.items():
            if type(item) is str:
                if (key == "data" and block.get("type") in ("image", "audio")) or (
                    key == "blob" and not str(block.get("mimeType")).startswith("text/")
                ):
                    media[*path, key] = item
            elif key in _HOLDS_NO_MEDIA:
                continue
            elif type(item) is dict:
                blocks.append(((*path, key), item))
            elif type(item) is list:
                blocks += [((*path, key, n), each) for n, each in enumerate(item) if type(each) is dict]
    return media


def _opaque_paths(message: dict[str, Any]) -> tuple[Path, ...]:
    if isinstance(result := message.get("result"), dict):
        return (("id",), ("result", "nextCursor")) if _MODEL_READS.isdisjoint(result) else (("id",),)
    parameter = _OPAQUE_PARAMETER.get(str(message.get("method")).rpartition("/")[2])
    return (*_OPAQUE, ("params", parameter)) if parameter else _OPAQUE


def _links(message: dict[str, Any]) -> list[Path]:
    """The URLs that elicitations send to the person's browser, in either era."""
    holders: list[Path] = [("params",)] if message.get("method") == "elicitation/create" else []
    if isinstance(requests := get(message, "result", "inputRequests"), dict):
        asking = [key for key in requests if get(requests, key, "method") == "elicitation/create"]
        holders += [("result", "inputRequests", key, "params") for key in asking]
    if isinstance(needed := get(message, "error", "data", "elicitations"), list):
        holders += [("error", "data", "elicitations", index) for index in range(len(needed))]
    return [
        (*path, "url")
        for path in holders
        if get(message, *path, "mode") == "url" and _URL.fullmatch(str(get(message, *path, "url")))
    ]


def legible(
    raw: bytes, value: Any, found: list[Finding], media: dict[Path, str], handles: Collection[str]
) -> list[Finding]:
    """The findings outside ids, cursors, media and our `handles`, which may look like anything by chance."""
    paths = [path for path, data in media.items() if path[-1] == "data" and _BASE64.fullmatch(data)]
    for path in (*_opaque_paths(value), *_links(value)):
        if type(opaque := get(value, *path)) in (str, int) and len(text := str(opaque)) > 5:
            # Finding a value's place costs a parse, so it is done only if a finding may be there.
            suspect = (
                len(text) > _SHORT_OPAQUE or path[-1] == "url" or any(each.value in text for each in found)
            )
            paths += [path] if suspect else []
    spans = [span for _, span in jsontext.locate(raw, paths)] if paths else []
    if handles:
        spans += [each.span() for each in _HANDLE.finditer(raw) if each[0].decode() in handles]
    if not spans:
        return found
    spans.sort(reverse=True)
    kept = []
    for finding in found:
        while spans and spans[-1][1] <= finding.start:
            spans.pop()
        if not spans or finding.start < spans[-1][0] or finding.end > spans[-1][1]:
            kept.append(finding)
    return kept
