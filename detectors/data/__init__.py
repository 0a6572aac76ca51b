"""The patterns, word lists and weights that the package ships, as TOML and JSON, which can run no code."""

import tomllib
from importlib.resources import files
from typing import Any, Final

import orjson

FORMAT: Final = 1


def load(name: str) -> Any:
    """The content of one of this folder's files."""
    text = files(__package__).joinpath(name).read_text(encoding="utf-8")
    content = tomllib.loads(text) if name.endswith(".toml") else orjson.loads(text)
    if content["v"] != FORMAT:
        raise ValueError(f"{name} has format {content['v']}, and this release reads {FORMAT}")
    return content
