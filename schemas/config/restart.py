"""The keys that a running process cannot change. Every other key takes effect on a reload."""

from typing import Final

from schemas.config import Config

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


def keep_fixed(running: Config, loaded: Config) -> tuple[Config, list[str]]:
    """`loaded` with the running value of each key that needs a restart, and those of them that changed."""
    kept = {key: old for key in NEEDS_RESTART if (old := getattr(running, key)) != getattr(loaded, key)}
    return loaded.model_copy(update=kept), list(kept)
