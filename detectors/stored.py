"""Reads the word lists and weights that the package ships. They are JSON, which can run no code."""

from importlib.resources import files
from typing import Any, Final

import orjson

FORMAT: Final = 1


def read(name: str) -> Any:
    content = orjson.loads(files(__package__).joinpath("data", name).read_bytes())
    if content["v"] != FORMAT:
        raise ValueError(f"{name} has format {content['v']}, and this release reads {FORMAT}")
    return content
