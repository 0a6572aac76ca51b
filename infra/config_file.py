"""Reads the YAML files that users write, and explains their mistakes."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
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
_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)|file:([^}]+))\}")
_YAML_HINTS = {
    "alias": 'put quotes round a glob that starts with *, as in "*"',
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the backticks, which belong to the page that this was copied from",
    "mapping values": "check the indentation, and that a plain space follows each colon here and above",
    "but got '{'": 'inside brackets or braces, put quotes round "${NAME}"',
}


def load_config(path: Path) -> Config:
    if not path.exists():
        raise ConfigError(f"{path}: no such file. Name one with -c, or write one with `customs init`")
    return load(path, Config)


def load(path: Path, model: type[Model]) -> Model:
    text = read_text(path)
    try:
        document = _expand(YAML(typ="safe").load(text), path, ())
        return model.model_validate(document, context={"folder": path.absolute().parent})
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


def _expand(value: Any, path: Path, key: Key) -> Any:
    """Variables are read after parsing, so their values are only ever text."""

    def variable(match: re.Match[str]) -> str:
        if match[2]:
            try:
                return read_text(path.parent / match[2]).rstrip("\n")
            except ConfigError as error:
                raise ConfigError(_at(path, _dotted(key), str(error))) from None
        if match[1] not in os.environ:
            raise ConfigError(_at(path, _dotted(key), f"the environment variable {match[1]} is not set"))
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {name: _expand(item, path, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, path, (*key, index)) for index, item in enumerate(value)]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _dotted(key: Key) -> str:
    return ".".join(str(part) for part in key if part != "[key]")


def _at(path: Path, key: str, problem: str) -> str:
    return f"{path}:{line_of(path, key)}: {key}: {problem}" if key else f"{path}: {problem}"


def _explain(error: ErrorDetails, path: Path, model: type[BaseModel]) -> str:
    key, problem = _dotted(error["loc"]), error["msg"].removeprefix("Value error, ")
    match error["type"]:
        case "extra_forbidden":
            schema = model.model_json_schema()
            sections = (schema, *schema.get("$defs", {}).values())
            unknown = str(error["loc"][-1])
            known = {name for section in sections for name in section.get("properties", ())}
            close = difflib.get_close_matches(unknown.lower(), known, n=1)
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
