"""Drafts a first configuration from a server's catalogue. Whatever the server wrote is quoted or left out."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2

from console.services.policy import labels
from console.services.survey import Survey
from detectors import Scanner
from gateway.protocol.jsontext import get
from schemas.globs import Globs

AGENT = "my-agent"
MAX_RESOURCES = 20

_SAFE_NAME = re.compile(r"[A-Za-z0-9_./:-]{1,200}")
_READS = re.compile("get|list|search|read|find|fetch|lookup|show|describe|query|count|view|check|browse")
_WRITES = re.compile(
    "create|update|delete|remove|write|set|send|post|put|add|insert|drop|run|exec|execute|edit|move|merge"
    "|push|upload|publish|reply|clear|reset|cancel|pay|transfer"
)
_PROFILES = {
    "workspace": (
        "file directory git commit branch diff repository code",
        "work on a source tree, where addresses and sample keys are ordinary text",
    ),
    "internal": (
        "customer contact account invoice order ticket record employee query table",
        "suggest a system of record, which may get back the personal data that it gave",
    ),
}
_ARGUMENT_CLASSES = {
    "email": r"(?:^|_)e_?mail(?:_address)?(?:e?s)?$",
    "phone": r"(?:^|_)(?:phone|mobile|telephone)(?:_number)?s?$",
    "credit_card": r"(?:^|_)(?:credit_card|card_number)$",
    "iban": r"(?:^|_)iban$",
    "us_ssn": r"(?:^|_)(?:ssn|social_security_number)$",
    "person": r"(?:^|_)(?:first|last|full|given|family|customer|contact)_name$",
    "location": r"(?:^|_)(?:street|(?:street|shipping|billing|postal|home)_address)$",
}


@dataclass(frozen=True)
class Proposal:
    name: str
    withheld: str  # why it is not granted, or empty
    classes: list[str]
    labelled: labels.Labelled


def _needed_classes(schema: Any, name: str = "") -> Iterator[str]:
    if get(schema, "format") in ("email", "idn-email"):
        yield "email"
    if get(schema, "type") != "boolean":
        yield from (
            cls
            for cls, pattern in _ARGUMENT_CLASSES.items()
            if re.search(pattern, "_".join(labels.words(name)))
        )
    if isinstance(properties := get(schema, "properties"), dict):
        for key, child in properties.items():
            yield from _needed_classes(child, key)
    options = get(schema, "anyOf")
    for child in filter(None, [get(schema, "items"), *(options if isinstance(options, list) else [])]):
        yield from _needed_classes(child)


def _propose(
    tool: dict[str, Any], allowed: Globs[None], scanner: Scanner, neighbours: Collection[str]
) -> Proposal:
    name, read_only = tool["name"], get(tool, "annotations", "readOnlyHint")
    words = set(labels.words(name))
    if any(found.cls == "injection" for found in scanner.scan_json(json.dumps(tool).encode(), "description")):
        withheld = "its definition holds instructions aimed at the model"
    elif name in allowed or read_only is True:
        withheld = ""
    elif (
        read_only is False
        or any(map(_WRITES.fullmatch, words))
        or get(tool, "annotations", "destructiveHint")
    ):
        withheld = "may change things"
    else:
        withheld = "" if any(map(_READS.fullmatch, words)) else "does not say that it only reads"
    return Proposal(
        name, withheld, sorted(set(_needed_classes(tool.get("inputSchema")))), labels.label(tool, neighbours)
    )


def _safe(items: Sequence[Any], key: str) -> list[Any]:
    """Those that can be named in a grant without acting as a glob or a variable, each once."""
    named = {item[key]: item for item in items if isinstance(get(item, key), str)}
    return [item for name, item in named.items() if _SAFE_NAME.fullmatch(name)]


def _propose_profile(found: Survey) -> tuple[str, str]:
    """A profile for the server and the reason for it, or two empty texts."""
    names = [tool["name"] for tool in _safe(found.tools, "name")]
    votes = {
        profile: [name for name in names if labels.mentions(name, hints)]
        for profile, (hints, _) in _PROFILES.items()
    }
    profile = max(votes, key=lambda profile: len(votes[profile]))
    if len(votes[profile]) * 3 < len(names) or not names:
        return "", ""
    return profile, f"tools such as {' and '.join(votes[profile][:2])} {_PROFILES[profile][1]}"


def route_name(found: Survey) -> str:
    words = [word for word in re.findall(r"[a-z0-9]+", found.name.lower()) if word not in ("mcp", "server")]
    return "-".join(words[:2])[:40] or "server"


def new_file(port: int) -> str:
    """A configuration with no routes yet."""
    return _rendered("customs.yaml.j2", port=port)


def draft_route(
    name: str, settings: dict[str, Any], found: Survey, allow: Sequence[str], profile: str | None
) -> tuple[str, list[str]]:
    """A route's entry, which begins with its `settings`, and what to tell the user about it."""
    allowed, scanner = Globs.of(allow), Scanner()
    named = {tool["name"]: tool for tool in _safe(found.tools, "name")}
    tools = [_propose(tool, allowed, scanner, named) for tool in named.values()]
    templates = [re.sub(r"\{.*", "", str(get(item, "uriTemplate"))) for item in found.templates]
    resources = [item["uri"] for item in _safe(found.resources, "uri")]
    resources += [f"{prefix}*" for prefix in templates if _SAFE_NAME.fullmatch(prefix)]
    proposed, why = ("", "") if profile else _propose_profile(found)
    text = _rendered(
        "route.yaml.j2",
        route=name,
        agent=AGENT,
        settings=settings | ({"profile": profile} if profile else {}),
        tools=tools,
        allow=allow,
        proposed=(proposed, why),
        resources=resources[:MAX_RESOURCES],
        prompts=[item["name"] for item in _safe(found.prompts, "name")],
    )
    granted = f"grants {sum(not it.withheld for it in tools)} of {len(found.tools)} tools"
    notes = [f"grants {', '.join(allow)}" if allow and not tools else granted]
    return text, notes + [f"consider `profile: {proposed}`, which is there as a comment: {why}"] * bool(why)


def _rendered(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["quote"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(files(__package__).joinpath(template).read_text()).render(values)
