"""`customs audit verify`."""

import codecs
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import click
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from console.cli.audit.shared import current_config, kept_checkpoints, own_trust, progress
from console.cli.options import config_option
from console.output import printable, write_jsonl
from infra.config_file import load_config, read_text
from infra.store import open_store
from processors.evidence.bundles import verify_bundle
from processors.evidence.stored import verify_store
from processors.evidence.verifier import Report, iso
from schemas.bundle import MAX_LINE_BYTES
from schemas.chain import Checkpoint, Trust
from schemas.errors import ConfigError, CustomsError

MAX_NOTES = 20

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)


@click.command()
@config_option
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
    type=_FILE,
    multiple=True,
    help="Checkpoints that you kept, from `customs audit checkpoint`. May be repeated.",
)
@click.option("--bodies/--no-bodies", default=True, help="Whether to check the store's bodies too.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")
def verify(
    config_path: Path,
    bundle: BinaryIO | None,
    keys: Sequence[str],
    checkpoints: Sequence[Path],
    bodies: bool,
    as_json: bool,
) -> None:
    """Check the store, or an exported BUNDLE, against its signatures. Damage exits with 1.

    With --key, a bundle needs no configuration and no service.

    \b
    Examples:
      customs audit verify
      customs audit verify evidence.jsonl --key customs.pem --checkpoint january.jsonl
    """
    if bundle and not keys and not config_path.exists():
        raise click.UsageError("give --key with the file that `customs keys public` wrote")
    trust = (
        Trust(key for given in keys for key in _public_keys(given))
        if keys
        else own_trust(load_config(config_path))
    )
    kept = [checkpoint for path in checkpoints for checkpoint in _checkpoints(path, trust)]
    with progress("Verified") as show:
        if bundle:
            report = verify_bundle(_lines(bundle), trust, kept, show)
        else:
            config = current_config(config_path)
            kept += kept_checkpoints(config, trust)
            with open_store(config) as store:
                report = verify_store(store, trust, kept, bodies=bodies, progress=show)
    if as_json:
        write_jsonl([_as_json(report)], sys.stdout)
    else:
        click.echo("\n".join(describe(report)))
    if report.damage:
        sys.exit(1)


def describe(report: Report) -> Iterator[str]:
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
    counts = (
        "records",
        "withheld",
        "bodies",
        "erased",
        "unreadable",
        "checkpoints",
        "person",
        "notes",
    )
    return {
        "ok": not report.damage,
        "complete_to": None if report.complete_to is None else iso(report.complete_to),
        "chains": len(report.ends),
        **{name: getattr(report, name) for name in counts},
        "damage": [
            {
                "kind": each.kind,
                "chain": each.chain,
                "seq": each.seq,
                "call_id": each.call,
                "message": str(each),
            }
            for each in report.damage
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
    """From a PEM file, or from its text."""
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
