"""The keys that a running process cannot change. Every other key takes effect on a reload."""

from typing import Any, Final, TypeVar

from pydantic import BaseModel

Model = TypeVar("Model", bound=BaseModel)

NEEDS_RESTART: Final = (
    "listen",
    "admin_listen",
    "tls",
    "workers",
    "data_dir",
    "keys_dir",
    "kafka",
    "clickhouse",
    "state",
)


def keep_fixed(running: Model, loaded: Model, prefix: str = "") -> tuple[Model, list[str]]:
    """`loaded` with the running value of each key that needs a restart, and those of them that changed."""
    kept: dict[str, Any] = {}
    refused = []
    for name in type(loaded).model_fields:
        key, old, new = prefix + name, getattr(running, name), getattr(loaded, name)
        if key in NEEDS_RESTART and old != new:
            kept[name] = old
            refused.append(key)
        elif any(fixed.startswith(f"{key}.") for fixed in NEEDS_RESTART):
            kept[name], inner = keep_fixed(old, new, f"{key}.")
            refused += inner
    return loaded.model_copy(update=kept), refused
