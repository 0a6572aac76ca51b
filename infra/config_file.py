"""Reads the YAML files that users write, and explains their mistakes."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from schemas.config import Config
from schemas.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)
Key = Sequence[str | int]

MAX_ERRORS_SHOWN = 10
_NOT_POLICY = (
    "tls",
    "data_dir",
    "keys_dir",
    "kafka",
    "clickhouse",
    "state",
    "alerts",
    "evidence",
    "console",
    "launch",
)
_HOW_TO_REACH = ("credential", "tls", "headers", "scrub", "introspection", "jwks_file", "jwks_url")
_NOWHERE = {"upstream": "http://127.0.0.1/"}
_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)|file:([^}]+))\}")
_YAML_HINTS = {
    "alias": 'put quotes round a glob that starts with *, as in "*"',
    "for the tag '!": 'put quotes round an exclusion, as in "!refund"',
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the backticks, which belong to the page that this was copied from",
    "mapping values": "check the indentation, and that a plain space follows each colon here and above",
    "but got '{'": 'inside brackets or braces, put quotes round "${NAME}"',
}


def load_policy(path: Path) -> Config:
    """The configuration for trying its policy, where its secrets and services need not be at hand."""
    return load_config(path, only_policy=True)


def load_config(path: Path, *, only_policy: bool = False) -> Config:
    if not path.exists():
        raise ConfigError(f"{path}: no such file. Name one with -c, or write one with `customs init`")
    return load(path, Config, _policy_part) if only_policy else load(path, Config)


def load(path: Path, model: type[Model], part: Callable[[Any], Any] = lambda whole: whole) -> Model:
    text = read_text(path)
    try:
        context = {"folder": path.absolute().parent, "variables": [], "files": []}
        document = _expand(part(_without_extensions(_parsed(text))), path, (), context)
        return model.model_validate(document, context=context)
    except MarkedYAMLError as error:
        # The problem's own text quotes both values of a duplicate key, and either may be a secret.
        problem = str(error.problem).partition(" with value")[0]
        hints = [f"; {hint}" for clue, hint in _YAML_HINTS.items() if clue in f"{error.context} {problem}"]
        raise ConfigError(f"{path}:{error.problem_mark.line + 1}: {problem}{''.join(hints)}") from None
    except ValidationError as error:
        details = error.errors()[:MAX_ERRORS_SHOWN]
        raise ConfigError("\n".join(_explain(detail, path, model) for detail in details)) from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: cannot be read as YAML: {error}") from None


def _parsed(text: str) -> Any:
    """What a server is given stays as it was written, where YAML would read 3.10 as 3.1, and 007 as 7."""

    def under(nodes: list[Node | None], *names: str) -> list[Node | None]:
        return [child for node in nodes for name, _, child in _children(node) if not names or name in names]

    yaml = YAML(typ="safe")
    if (root := yaml.compose(text)) is None:
        return None
    routes = under(under([root], "routes"))
    for node in under(under(routes, "headers") + under(under(routes, "upstream"), "command", "env")):
        if node and node.tag in ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float"):
            node.tag = "tag:yaml.org,2002:str"
    return yaml.constructor.construct_document(root)


def _without_extensions(document: Any) -> Any:
    """Top-level keys that start with `x-` are the user's own, to hold YAML anchors."""
    if not isinstance(document, dict):
        return document
    return {key: value for key, value in document.items() if not str(key).startswith("x-")}


def _policy_part(document: Any) -> Any:
    """Leaves out what says how to reach things, and keeps what bears on a decision."""

    def without(section: Any, keys: Collection[str]) -> Any:
        return {k: v for k, v in section.items() if k not in keys} if isinstance(section, dict) else section

    document = without(document, _NOT_POLICY)
    with suppress(AttributeError, TypeError):  # a file of the wrong shape is explained when it is validated
        document["issuers"] = [without(each, _HOW_TO_REACH) for each in document.get("issuers") or ()]
        routes = (document.get("routes") or {}).items()
        document["routes"] = {name: without(each, _HOW_TO_REACH) | _NOWHERE for name, each in routes}
    return document


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8; save it with that encoding") from None


def line_of(path: Path, dotted_key: str) -> int:
    """The line of the key, or of as much of it as the file spells out."""
    node, line, rest = YAML(typ="safe").compose(read_text(path)), 1, f"{dotted_key}."
    # A name may itself hold dots, so the longest one that fits is taken.
    while fitting := [child for child in _children(node) if rest.startswith(f"{child[0]}.")]:
        name, line, node = max(fitting, key=lambda child: len(child[0]))
        rest = rest[len(name) + 1 :]
    return line


def _children(node: Node | None) -> Iterator[tuple[str, int, Node | None]]:
    if isinstance(node, MappingNode):
        yield from ((str(key.value), key.start_mark.line + 1, value) for key, value in node.value)
    elif isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            yield str(index), item.start_mark.line + 1, item
            if isinstance(item.value, str):
                yield item.value, item.start_mark.line + 1, None


def _expand(value: Any, path: Path, key: Key, context: dict[str, Any]) -> Any:
    """Reads variables after parsing, so that their values are only ever text, and notes what it read."""

    def variable(match: re.Match[str]) -> str:
        if match[2]:
            context["files"].append(context["folder"] / match[2])
            try:
                return re.sub(r"\n\s*\Z", "", read_text(path.parent / match[2]))
            except ConfigError as error:
                raise ConfigError(_at(path, _dotted(key), str(error))) from None
        if match[1] not in os.environ:
            raise ConfigError(_at(path, _dotted(key), f"the environment variable {match[1]} is not set"))
        return os.environ[match[1]]

    def noted(match: re.Match[str]) -> str:
        context["variables"].append(text := variable(match))
        return text

    if isinstance(value, dict):
        return {name: _expand(item, path, (*key, name), context) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, path, (*key, index), context) for index, item in enumerate(value)]
    return _VARIABLE.sub(noted, value) if isinstance(value, str) else value


def _dotted(key: Key) -> str:
    return ".".join(
        str(part) for part in key if part not in ("[key]", "[one]", "[several]", "[url]", "[program]")
    )


def _at(path: Path, key: str, problem: str) -> str:
    return f"{path}:{line_of(path, key)}: {key}: {problem}" if key else f"{path}: {problem}"


def _keys_at(schema: dict[str, Any], key: Key) -> set[str]:
    """The keys that a model's JSON Schema allows in the section at this key."""

    def options(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        yield node
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from options(option)

    def inside(node: dict[str, Any], step: str | int) -> list[Any]:
        if isinstance(step, int):
            return [node.get("items")]
        named = node.get("properties", {}).get(step)
        return [named or node.get("additionalProperties"), *node.get("patternProperties", {}).values()]

    nodes = list(options(schema))
    for step in key:
        children = [child for node in nodes for child in inside(node, step) if isinstance(child, dict)]
        nodes = [option for child in children for option in options(child)] or nodes  # or a union's tag
    return {name for node in nodes for name in node.get("properties", ())}


def _explain(error: ErrorDetails, path: Path, model: type[BaseModel]) -> str:
    key, problem = _dotted(error["loc"]), error["msg"].removeprefix("Value error, ")
    match error["type"]:
        case "extra_forbidden":
            schema = model.model_json_schema()
            sections = (schema, *schema.get("$defs", {}).values())
            unknown = str(error["loc"][-1])
            known = {name for section in sections for name in section.get("properties", ())}
            close = difflib.get_close_matches(unknown.lower(), _keys_at(schema, error["loc"][:-1]), n=1)
            if unknown in known:
                problem = "this key does not belong here; check its indentation"
            else:
                problem = f"unknown key; did you mean {close[0]}?" if close else "unknown key; remove it"
        case "missing":
            problem = "is required; add it"
        case "string_type":
            problem = "must be text; put quotes round it"
        case "list_type":
            problem = "must be a list, such as [a, b]"
        case "model_type" | "dict_type":
            problem = "must be a mapping of keys to values"
        case "value_error" if not key and ": " in problem:
            key, _, problem = problem.partition(": ")
    return _at(path, key, problem)
