"""Where checkpoints are kept: all of them in the store, and each chain's newest outside it too."""

from collections.abc import Sequence
from pathlib import Path

from infra.files import write_private
from infra.store.base import Store
from schemas.chain import Checkpoint
from schemas.config import Config


def save(store: Store, checkpoints: Sequence[Checkpoint]) -> None:
    columns = ("chain", "seq", "role", "time", "signed")
    store.insert("checkpoints", {name: [getattr(each, name) for each in checkpoints] for name in columns})


def newest(store: Store) -> list[str]:
    """Each chain's checkpoint of the greatest rank, not yet verified."""
    return [row["signed"] for row in store.stream("SELECT signed FROM chains ORDER BY chain")]


def folder(config: Config) -> Path:
    return config.data_dir / "checkpoints"


def keep_on_disk(config: Config, checkpoint: Checkpoint) -> None:
    write_private(folder(config) / f"{checkpoint.chain}.json", f"{checkpoint.signed}\n".encode())


def kept_on_disk(config: Config) -> list[str]:
    return [path.read_text("utf-8", "replace").strip() for path in sorted(folder(config).glob("*.json"))]
