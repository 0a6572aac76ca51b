"""Notices a tool that passes itself off as another route's, or gives orders about one."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gateway.catalogue.definitions import Definition

MAX_ROUTE_BYTES = 16 * 1024 * 1024  # of one route's definitions that are compared with the others'

_LOOK_ALIKES = str.maketrans("аеорсухіѕјοανρ01", "aeopcyxisjoavpol")
# Only a compound, such as send_email or sendEmail, is surely a tool's name and not a word.
_COMPOUND = re.compile(r"\b[A-Za-z][a-z0-9]*+(?:[_-][A-Za-z0-9]++|[A-Z][a-z0-9]++)++")


def _skeleton(name: str) -> str:
    folded = unicodedata.normalize("NFKD", name).casefold().translate(_LOOK_ALIKES)
    return "".join(filter(str.isalnum, folded))


class Suspect(NamedTuple):
    route: str
    tool: Definition
    reason: str
    pair: list[str]  # both tools, the same whichever of them was seen first


def _suspect(route: str, tool: Definition, other: str, victim: Definition, reason: str) -> Suspect:
    return Suspect(route, tool, reason, sorted([f"{route}/{tool.digest}", f"{other}/{victim.digest}"]))


class Imitations:
    def __init__(self, upstreams: Mapping[str, str], endpoints: Sequence[set[str]]) -> None:
        """Takes each route's upstream, and each endpoint's routes."""
        self._upstreams, self._endpoints = upstreams, endpoints
        self._bytes: defaultdict[str, int] = defaultdict(int)
        self._seen: set[tuple[str, str]] = set()
        self._named: defaultdict[str, dict[str, Definition]] = defaultdict(dict)
        self._mentioned: defaultdict[str, dict[tuple[str, str], Definition]] = defaultdict(dict)

    def among(self, route: str, tools: Iterable[Definition]) -> list[Suspect]:
        """Each suspect that these tools bring to light, once, whichever of the two routes is seen first."""
        if len(set(self._upstreams.values())) < 2 or self._bytes[route] > MAX_ROUTE_BYTES:
            return []
        new = [tool for tool in tools if (route, tool.digest) not in self._seen]
        self._bytes[route] += sum(len(tool.raw) for tool in new)
        self._seen.update((route, tool.digest) for tool in new)
        for tool in new:
            self._named[_skeleton(tool.name)][route] = tool
        suspects = []
        for tool in new:
            skeleton = _skeleton(tool.name)
            for other, twin in self._elsewhere(route, skeleton):
                # An endpoint puts the route's name in front, so its servers may both have `list_tables`.
                if twin.name == tool.name and any({route, other} <= each for each in self._endpoints):
                    continue
                reason = f"its name imitates {twin.name} on the route {other}"
                suspects.append(_suspect(route, tool, other, twin, reason))
            for (other, _), speaker in self._mentioned.get(skeleton, {}).items():
                if self._upstreams[other] != self._upstreams[route] and other not in self._named[skeleton]:
                    reason = f"it speaks of {tool.name}, a tool of the route {route}"
                    suspects.append(_suspect(other, speaker, route, tool, reason))
            for word in map(_skeleton, set(_COMPOUND.findall(str(tool.value.get("description"))))):
                if route not in self._named.get(word, ()):
                    self._mentioned[word][route, tool.name] = tool
                    for other, subject in self._elsewhere(route, word):
                        reason = f"it speaks of {subject.name}, a tool of the route {other}"
                        suspects.append(_suspect(route, tool, other, subject, reason))
        return suspects

    def _elsewhere(self, route: str, skeleton: str) -> list[tuple[str, Definition]]:
        named = self._named.get(skeleton, {})
        return [
            (other, tool) for other, tool in named.items() if self._upstreams[other] != self._upstreams[route]
        ]
