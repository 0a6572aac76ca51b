"""Which resource URIs a grant covers, however a server decodes and resolves them."""

import re
import unicodedata
from collections.abc import Collection
from urllib.parse import unquote

from schemas.globs import Selection, overlap

MAX_DECODING_ROUNDS = 5

_DOT_SEGMENT = re.compile(r"(?:^|[/\\:=])\.\.[. ]*(?:[/\\;?#&]|$)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_TEMPLATE_VARIABLE = re.compile(r"\{[^{}]*\}")
_IDLE_SEGMENTS = re.compile(r"(?<=[^:/])[/\\]+(?:\.[/\\]+)*")


class Resources:
    def __init__(self, patterns: Collection[str]) -> None:
        selection = Selection(patterns)
        self._included, self._names = selection.included, set(selection.included)
        # Some servers ignore letter case, so an exclusion does.
        self._excluded = Selection([pattern.casefold() for pattern in selection.excluded])
        self._excludes = any(True for _ in selection.excluded)

    def __contains__(self, uri: str) -> bool:
        named = "*" in self._names or uri in self._names
        if named and not self._excludes:
            return True
        decoded = uri
        for _ in range(MAX_DECODING_ROUNDS):
            decoded = unicodedata.normalize("NFKC", unquote(decoded))
        if unquote(decoded) != decoded or _CONTROL.search(decoded) or _DOT_SEGMENT.search(decoded):
            return False
        path = _IDLE_SEGMENTS.sub("/", re.split("[?#]", decoded)[0])
        if any(
            spelling.casefold() in self._excluded for spelling in (uri, decoded, path, path.rstrip("/. "))
        ):
            return False
        # A query or a fragment must not be what satisfies the glob's ending.
        located = uri.partition("#")[0]
        by_path = located.partition("?")[0] in self._included
        return named or by_path or any("?" in glob for glob, _ in self._included.matches(located))

    def covers_template(self, template: str) -> bool:
        glob = _TEMPLATE_VARIABLE.sub("*", template)
        return glob.casefold() not in self._excluded and any(overlap(glob, each) for each in self._included)
