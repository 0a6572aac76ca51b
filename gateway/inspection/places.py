"""Which file or record a call is about, read from the arguments that name it."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import orjson

MAX_PLACES = 100

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# Arguments that name one thing, each under the name that it is compared by.
_THINGS = {
    **dict.fromkeys(("path", "file", "file path", "filepath", "file name", "filename"), "path"),
    **dict.fromkeys(("relative path", "absolute path", "notebook path"), "path"),
    **dict.fromkeys(("uri", "url"), "uri"),
    **{name: name for name in ("id", "uuid", "key")},
}
_IDENTIFIERS = {"id", "uuid", "key", "number", "name", "slug", "path"}
# Arguments that say where the thing is. Alone they name no place, but they must match too.
_CONTAINERS = {
    *("owner", "repo", "repository", "org", "organization", "tenant", "workspace", "project", "team", "site"),
    *("folder", "directory", "dir", "drive", "bucket", "namespace", "space", "channel", "board", "calendar"),
    *("database", "db", "schema", "table", "collection", "base", "sheet", "entity", "object", "type"),
}
# Beside a required id, one of these that is optional is a field of the record, and does not say where it is.
_ALSO_FIELDS = {"owner", "organization", "team", "type", "url"}
# A tool that starts with one of these makes something new inside what its arguments name.
_ADDS = {"add", "append", "comment", "create", "insert", "new", "post", "reply", "send", "share"}


def _words(name: str) -> list[str]:
    return [word.lower().removesuffix("s") for word in _WORD.findall(name)]


def naming_arguments(
    tool: str, properties: Iterable[str], required: Collection[str]
) -> tuple[dict[str, str], set[str]]:
    """Of a tool's arguments, the name by which each naming one is compared, and those that name a thing."""
    tool_words, names, things = _words(tool), {}, set()
    for argument in properties:
        words = _words(argument)
        stem = words[:-1] if len(words) > 1 and words[-1] in _IDENTIFIERS else words
        name = " ".join(words)
        # `issue_number` names a thing for get_issue, and only where the comment goes for add_issue_comment.
        is_subject = stem != words and stem[-1] in tool_words and tool_words[0] not in _ADDS
        if name in _THINGS or (is_subject and words[-1] != "name" and stem[-1] not in _CONTAINERS):
            things.add(argument)
        elif is_subject and stem[-1] == tool_words[-1] and words[-1] != "name":
            things.add(argument)  # a container is the thing for update_project
        elif not stem or stem[-1] not in _CONTAINERS:
            continue
        names[argument] = _THINGS.get(name, name)
    if any(names[thing].split()[-1] in ("id", "uuid") for thing in things if thing in required):
        names = {
            argument: name
            for argument, name in names.items()
            if argument in required or _words(argument)[0] not in _ALSO_FIELDS
        }
    return names, things & names.keys()


def places(arguments: Any, names: Mapping[str, str], things: Collection[str]) -> list[bytes]:
    """Each place that the arguments name: one, one for each member of a list such as `paths`, or none."""
    given = {key: arguments[key] for key in names if arguments.get(key) not in (None, "", [])}
    if not any(key in things for key in given):
        return []
    listed = next((key for key in given if key in things and isinstance(given[key], list)), None)
    choices = [given | {listed: member} for member in given[listed]] if listed else [given]
    if len(choices) > MAX_PLACES:
        return []
    # An id is the same whether it is sent as 7 or as "7".
    return [orjson.dumps(sorted((names[key], str(value)) for key, value in each.items())) for each in choices]
