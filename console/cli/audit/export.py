"""`customs audit export` and `customs audit checkpoint`."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import click

from console.cli.audit.shared import (
    check_order,
    current_config,
    kept_checkpoints,
    own_trust,
    progress,
    time_range,
)
from console.cli.audit.verify import describe
from console.cli.options import config_option
from console.services.queries import microseconds
from infra.keys import Keys
from infra.store import open_store
from processors.evidence.bundles import verify_bundle
from processors.evidence.export import Export
from processors.evidence.reading import newest_checkpoints
from schemas.chain import Signer
from schemas.errors import CustomsError


@click.command()
@config_option
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The bundle. Absent: standard output.",
)
@click.option("--person", help="Only this person's records, with digests in place of anyone else's.")
@time_range
@click.option("--bodies/--no-bodies", default=True, help="Whether to include the masked payloads.")
def export(
    config_path: Path,
    output: Path | None,
    person: str | None,
    since: datetime | None,
    until: datetime | None,
    bodies: bool,
) -> None:
    """Write a bundle that an auditor can verify with only the public key. It is verified as it is written.

    \b
    Examples:
      customs audit export --since 2027-01-01 --until 2027-04-01 -o q1.jsonl
      customs audit export --person ada -o ada.jsonl
    """
    check_order(since, until)
    if person == "":
        raise click.UsageError("--person is empty")
    if output is None and sys.stdout.isatty():
        raise click.UsageError("name the bundle with -o, or redirect standard output")
    config = current_config(config_path)
    trust, signer = own_trust(config), Signer(Keys(config).ring("checkpoint")[0])
    kept = kept_checkpoints(config, trust)
    start, end = (microseconds(moment) if moment else None for moment in (since, until))
    with open_store(config) as store, progress("Exported") as show:
        plan = Export(store, trust, since=start, until=end, person=person, bodies=bodies)
        if person is not None and not plan.header.chains:
            raise CustomsError("that person has no records to export")
        with _destination(output) as file:
            lines = _written(plan.lines(signer), file)
            report = verify_bundle(lines, trust, kept, show)
            for _ in lines:  # a damaged record is exported whole, as evidence of the damage
                pass
    report.notes = [note for note in report.notes if not note.startswith("not checked")]
    click.echo("\n".join(describe(report)), err=True)
    if report.damage:
        sys.exit(1)


@click.command()
@config_option
def checkpoint(config_path: Path) -> None:
    """Print each chain's newest signed checkpoint, for an auditor to keep.

    Given to `audit verify --checkpoint` later, it exposes a rollback even by the holder of the signing key.

    \b
    Example:
      customs audit checkpoint > january.jsonl
    """
    config = current_config(config_path)
    with open_store(config) as store:
        for each in newest_checkpoints(store, own_trust(config)).values():
            click.echo(each.signed)


def _written(lines: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    for line in lines:
        file.write(line + b"\n")
        yield line


@contextlib.contextmanager
def _destination(path: Path | None) -> Iterator[BinaryIO]:
    """A file appears whole or not at all, and only its owner can read it."""
    if path is None or str(path) == "-":
        yield sys.stdout.buffer
        return
    # A device or a pipe is written in place.
    draft = path if path.exists() and not path.is_file() else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
        if draft != path:
            draft.replace(path)
    except OSError as error:
        raise CustomsError(f"{path}: {error.strerror}") from None
    finally:
        if draft != path:
            with contextlib.suppress(OSError):
                draft.unlink()
