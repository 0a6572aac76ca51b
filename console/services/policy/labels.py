"""Proposes each tool's labels and destinations: reviewed ones for a known server, and otherwise a guess."""

import re
import tomllib
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from gateway.protocol.jsontext import get
from schemas.events import Label
from schemas.globs import Globs

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_HINTS: dict[Label, str] = {
    "private": "customer user file query record invoice account contact order table",
    "untrusted": "fetch browse web url issue comment inbox ticket page review",
    "outbound": "send post publish push upload reply notify webhook fetch share invite forward",
    "destructive": "delete remove drop purge destroy reset wipe",
}
_DESTINATIONS = re.compile(
    r"to|b?cc|(?:recipient|participant|attendee|destination)s?|(?:\w+_)?(?:url|uri)s?|channel(?:_id)?|webhook"
)


class Labelled(NamedTuple):
    labels: list[Label]
    destinations: list[str]
    is_reviewed: bool = False


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def mentions(name: str, hints: str) -> bool:
    """Whether a name has one of these words, or its plural."""
    return any(form in hints.split() for word in words(name) for form in (word, word.removesuffix("s")))


def label(tool: dict[str, Any], neighbours: Collection[str]) -> Labelled:
    """`neighbours` are the names of all the server's tools, by which a known server is recognised."""
    inputs = get(tool, "inputSchema", "properties")
    inputs = [name for name in inputs if name.isidentifier()] if isinstance(inputs, dict) else []
    for server in _reviewed().values():
        if all(name in neighbours for name in server["has"]):
            for _, entry in Globs[Any](server["tools"]).matches(tool["name"]):
                return Labelled(entry["labels"], [it for it in entry.get("to", ()) if it in inputs], True)
    found = {each for each, hints in _HINTS.items() if mentions(tool["name"], hints)}
    places = [name for name in inputs if _DESTINATIONS.fullmatch("_".join(words(name)))]
    reads, destroys, is_open = (
        get(tool, "annotations", f"{it}Hint") for it in ("readOnly", "destructive", "openWorld")
    )
    if is_open is True:
        found.add("untrusted" if reads is True else "outbound")
    if destroys is True:
        found.add("destructive")
    if reads is True or destroys is False:
        found.discard("destructive")
    # Even a read sends something out, if the agent chooses its URL.
    if any("url" in name.lower() for name in places):
        found.add("outbound")
    return Labelled([each for each in _HINTS if each in found], places if "outbound" in found else [])


@cache
def _reviewed() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("reviewed.toml").read_text(encoding="utf-8"))
