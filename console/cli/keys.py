"""`customs keys`."""

from pathlib import Path
from typing import get_args

import click
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from console.cli.base import Installation, group
from console.operator import local_operator
from console.output import warn
from infra.keys import Keys, Purpose
from infra.log import open_log
from schemas import events
from schemas.chain import key_id
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Topic

_AFTER_RESET = {
    "seal": "Pins stand. Earlier handles, stand-ins and connections no longer open.",
    "control": "Every pin, quarantine and suspension is dropped: impose the last two again.",
    "checkpoint": "Check that `customs keys public` lists only your own keys, and give it to auditors again.",
    "fingerprint": "Earlier values can no longer be followed.",
}

purpose_argument = click.argument("purpose", type=click.Choice(get_args(Purpose), case_sensitive=False))


@group()
def keys() -> None:
    """Make, rotate or replace keys, and print the public ones.

    $ customs keys public > customs.pem
    $ customs keys rotate checkpoint
    """


def _keys_in(folder: Path) -> Keys:
    """The rings in a folder that belongs to no installation, so that none has a note of having been used."""
    return Keys(Config(keys_dir=folder.absolute(), data_dir=folder.absolute() / "unused"))


@keys.command(cls=click.Command)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def create(folder: Path) -> None:
    """Make every ring for a new installation, in FOLDER. It needs no configuration."""
    if any(folder.glob("*")):
        raise CustomsError(f"{folder} is not empty. Name a new folder, so that no key is replaced or mixed")
    for purpose in get_args(Purpose):
        _keys_in(folder).ring(purpose)
    warn(f"Made the keys in {folder}. Keep a copy somewhere safe.")


@keys.command()
def public(here: Installation) -> None:
    """Print the public keys that verify checkpoints and exports, as PEM, the newest first.

    $ customs keys public > customs.pem
    """
    for key in here.keys.public():
        click.echo(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode(), nl=False)
        warn(f"Key id {key_id(key)}")


@keys.command()
@purpose_argument
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Rotate the ring in this folder, instead of the configuration's.",
)
def rotate(here: Installation, purpose: Purpose, folder: Path | None) -> None:
    """Make a new active key. The earlier ones stay, so that what they signed or sealed still opens.

    $ customs keys rotate checkpoint
    """
    if folder and not (folder / f"{purpose}.json").exists():
        raise CustomsError(f"{folder} has no {purpose}.json to rotate")
    rings = _keys_in(folder) if folder else here.keys
    rings.rotate(purpose)
    advice = (
        "Give auditors `customs keys public` again." if purpose == "checkpoint" else "Then restart Customs."
    )
    warn(f"Rotated. Copy {rings.folder / purpose}.json to any replica that has its own. {advice}")


@keys.command()
@purpose_argument
async def reset(here: Installation, purpose: Purpose) -> None:
    """Start afresh after a ring has been lost for good. This goes on the record.

    $ customs keys reset seal
    """
    here.keys.check_lost(purpose)
    fields = {"rule": "action.reset", "person": local_operator(), "detail": {"keys": purpose}}
    async with open_log(here.config) as log:
        await log.append(Topic.EVENTS, "", events.encode(events.new_record("action", fields)))
    here.keys.reset(purpose)
    warn(f"Made {here.keys.folder / purpose}.json; copy it to any replica that has its own.")
    warn(_AFTER_RESET.get(purpose, "Restart Customs."))
