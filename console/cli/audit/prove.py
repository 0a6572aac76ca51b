"""The commands that prove the record: `customs audit verify`, `export` and `checkpoint`."""

import codecs
import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import click
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from console.cli.base import Installation, command
from console.cli.options import FILE, time_range
from console.output import print_rows, printable, warn
from console.services import people
from console.services.evidence import kept_checkpoints, own_trust
from console.services.queries import Filter, microseconds
from infra.config_file import read_text
from processors.evidence.bundles import verify_bundle
from processors.evidence.export import Export
from processors.evidence.reading import newest_checkpoints
from processors.evidence.stored import verify_store
from processors.evidence.verifier import Report, iso
from schemas.bundle import MAX_LINE_BYTES
from schemas.chain import Checkpoint, Signer, Trust
from schemas.errors import ConfigError, CustomsError

MAX_NOTES = 20

_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)


@command()
@click.argument("bundle", type=click.File("rb"), required=False)
@click.option(
    "--key",
    "keys",
    multiple=True,
    metavar="PUBLIC_KEY",
    help="A PEM file from `customs keys public`. Absent: the configuration's own keys. May be repeated.",
)
@click.option(
    "--checkpoint",
    "checkpoints",
    type=FILE,
    multiple=True,
    help="Checkpoints that you kept, from `customs audit checkpoint`. May be repeated.",
)
@click.option("--bodies/--no-bodies", default=True, help="Whether to check the store's bodies too.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")
def verify(
    here: Installation,
    bundle: BinaryIO | None,
    keys: Sequence[str],
    checkpoints: Sequence[Path],
    bodies: bool,
    as_json: bool,
) -> None:
    """Check the store, or an exported BUNDLE, against its signatures. Damage exits with 1.

    With --key, a bundle needs no configuration and no service.

    $ customs audit verify
    $ customs audit verify evidence.jsonl --key customs.pem --checkpoint january.jsonl
    """
    if bundle and not keys and not here.path.exists():
        raise click.UsageError("give --key with the file that `customs keys public` wrote")
    trust = Trust(key for given in keys for key in _public_keys(given)) if keys else own_trust(here.config)
    kept = [checkpoint for path in checkpoints for checkpoint in _checkpoints(path, trust)]
    with _progress("Verified") as show:
        if bundle:
            report = verify_bundle(_lines(bundle), trust, kept, show)
        else:
            with here.store() as store:
                kept += kept_checkpoints(here.config, trust, warn)
                report = verify_store(store, trust, kept, bodies=bodies, progress=show)
    if as_json:
        print_rows([_as_json(report)], (), "jsonl")
    else:
        click.echo("\n".join(_describe(report)))
    if report.damage:
        sys.exit(1)


@contextlib.contextmanager
def _progress(verb: str) -> Iterator[Callable[[int], None]]:
    """Counts records on standard error: in place on a terminal, and otherwise a line for each million."""
    terminal, shown = sys.stderr.isatty(), 0

    def show(done: int) -> None:
        nonlocal shown
        if terminal or done // 1_000_000 > shown // 1_000_000:
            click.echo("\r" * terminal + f"{verb} {done:,} records", err=True, nl=not terminal)
            shown = done

    try:
        yield show
    finally:
        if terminal:
            click.echo("\r\x1b[K", err=True, nl=False)


def _describe(report: Report) -> Iterator[str]:
    """The report's lines, for a person."""
    if report.damage:
        yield from (printable(f"FAILED: {damage}") for damage in report.damage)
        return
    if not report.ends:
        yield "OK: there are no records to verify."
        return
    counts = {"record": report.records, "chain": len(report.ends), "checkpoint": report.checkpoints}
    amounts = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    yield f"OK: verified {amounts}. Bodies: {report.bodies:,} checked, {report.erased:,} erased."
    if report.complete_to is None:
        yield printable(f"This bundle proves that these records of {report.person} are in the signed chain.")
        yield "It proves inclusion, not completeness: only a full export shows that there are no others."
    elif report.since is not None and report.since > report.complete_to:
        yield f"Nothing has been signed after {iso(report.complete_to)}, which is before the range begins."
    else:
        start = "" if report.since is None else f"from {iso(report.since)} "
        yield f"The record is complete {start}up to {iso(report.complete_to)}."
        if report.withheld:
            yield f"{report.withheld:,} records at the edges are given by digest, as outside the range."
    if report.unreadable:
        yield f"{report.unreadable:,} entries of the log were not events, and are chained by their digests."
    yield from map(printable, report.notes[:MAX_NOTES])
    if len(report.notes) > MAX_NOTES:
        yield f"--json lists {len(report.notes) - MAX_NOTES:,} more notes."


def _as_json(report: Report) -> dict[str, object]:
    counts = ("records", "withheld", "bodies", "erased", "unreadable", "checkpoints", "person", "notes")
    return {
        "ok": not report.damage,
        "complete_to": None if report.complete_to is None else iso(report.complete_to),
        "chains": len(report.ends),
        **{name: getattr(report, name) for name in counts},
        "damage": [
            {"kind": it.kind, "chain": it.chain, "seq": it.seq, "call_id": it.call, "message": str(it)}
            for it in report.damage
        ],
    }


def _lines(bundle: BinaryIO) -> Iterator[bytes]:
    for number, line in enumerate(iter(functools.partial(bundle.readline, MAX_LINE_BYTES), b"")):
        if not number and line.startswith((b"\x1f\x8b", b"PK", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ConfigError(
                f"{bundle.name} is compressed or is not UTF-8; give the file as it was exported"
            )
        yield line


def _public_keys(given: str) -> list[Ed25519PublicKey]:
    """The Ed25519 keys in a PEM file, given by its path or as its text."""
    where, text = ("--key", given) if _PEM.search(given) else (given, read_text(Path(given)))
    try:
        keys = [load_pem_public_key(block.encode()) for block in _PEM.findall(text)]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    usable = [key for key in keys if isinstance(key, Ed25519PublicKey)]
    if not usable:
        raise ConfigError(
            f"{where} holds no Ed25519 public key in PEM form; `customs keys public` prints them"
        )
    return usable


def _checkpoints(path: Path, trust: Trust) -> Iterator[Checkpoint]:
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise ConfigError(f"{path} holds no checkpoints")
    for number, line in lines:
        try:
            yield Checkpoint.open(line.strip(), trust)
        except ValueError as error:
            raise CustomsError(f"{path}:{number}: this checkpoint cannot be trusted: {error}") from None


@command()
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The bundle. Absent: standard output.",
)
@click.option("--person", help="Only this person's records, with digests in place of anyone else's.")
@time_range
@click.option("--bodies/--no-bodies", default=True, help="Whether to include the masked payloads.")
def export(here: Installation, output: Path | None, which: Filter, bodies: bool) -> None:
    """Write a bundle that an auditor can verify with only the public key. It is verified as it is written.

    $ customs audit export --since 2027-01-01 --until 2027-03-31 -o q1.jsonl
    $ customs audit export --person ada -o ada.jsonl
    """
    if which.person == "":
        raise click.UsageError("--person is empty")
    if output is None and sys.stdout.isatty():
        raise click.UsageError("name the bundle with -o, or redirect standard output")
    trust, signer = own_trust(here.config), Signer(here.keys.ring("checkpoint")[0])
    start, end = (microseconds(moment) if moment else None for moment in (which.since, which.until))
    with here.store() as store, _progress("Exported") as show:
        kept = kept_checkpoints(here.config, trust, warn)
        person = which.person and (people.one(store, which.person) or which.person)
        plan = Export(store, trust, since=start, until=end, person=person, bodies=bodies)
        if which.person is not None and not plan.header.chains:
            raise CustomsError("that person has no records to export")
        with _destination(output) as file:
            lines = _written(plan.lines(signer), file)
            report = verify_bundle(lines, trust, kept, show)
            for _ in lines:  # a damaged record is exported whole, as evidence of the damage
                pass
    report.notes = [note for note in report.notes if not note.startswith("not checked")]
    warn("\n".join(_describe(report)))
    if report.damage:
        sys.exit(1)


@command()
def checkpoint(here: Installation) -> None:
    """Print each chain's newest signed checkpoint, for an auditor to keep.

    Given to `audit verify --checkpoint` later, it exposes a rollback even by the holder of the signing key.

    $ customs audit checkpoint > january.jsonl
    """
    with here.store() as store:
        for each in newest_checkpoints(store, own_trust(here.config)).values():
            click.echo(each.signed)


def _written(lines: Iterable[bytes], file: BinaryIO) -> Iterator[bytes]:
    for line in lines:
        file.write(line + b"\n")
        yield line


@contextlib.contextmanager
def _destination(path: Path | None) -> Iterator[BinaryIO]:
    """Opens the bundle for writing. A file appears whole or not at all, and only its owner can read it."""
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
