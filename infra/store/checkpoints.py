"""Where checkpoints are kept: all of them in the store, and each chain's newest outside it too."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from infra.files import write_private
from infra.store.base import Store
from schemas.chain import Checkpoint, Trust
from schemas.config import Config
from schemas.log import Entry

# Checking a signature is slow, and of a chain's checkpoints in the topic only the last few can be its newest.
WEIGHED: Final = 16


class Newest(dict[str, Checkpoint]):
    """For each chain, the authentic checkpoint that says most among those learnt."""

    forged = 0  # how many were not authentic

    def learn(self, signed: str, trust: Trust) -> Checkpoint | None:
        """None if the checkpoint is not authentic."""
        try:
            found = Checkpoint.open(signed, trust)
        except ValueError:
            self.forged += 1
            return None
        self[found.chain] = max(self.get(found.chain, found), found, key=lambda each: each.rank)
        return found

    def learn_published(self, entries: Sequence[Entry], trust: Trust) -> None:
        weighed: Counter[str] = Counter()
        for entry in reversed(entries):
            if weighed[entry.key] < WEIGHED:
                weighed[entry.key] += bool(self.learn(entry.value.decode(errors="replace"), trust))


def save(store: Store, checkpoints: Sequence[Checkpoint]) -> None:
    columns = ("chain", "seq", "role", "time", "signed")
    store.insert("checkpoints", {name: [getattr(each, name) for each in checkpoints] for name in columns})


def folder(config: Config) -> Path:
    return config.data_dir / "checkpoints"


def keep_on_disk(config: Config, checkpoint: Checkpoint) -> None:
    write_private(folder(config) / f"{checkpoint.chain}.json", f"{checkpoint.signed}\n".encode())


def kept_on_disk(config: Config) -> list[str]:
    return [path.read_text("utf-8", "replace").strip() for path in sorted(folder(config).glob("*.json"))]
