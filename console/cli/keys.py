"""`customs keys`."""

from typing import get_args

import click
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from console.cli.base import Installation, group
from console.output import warn
from infra.keys import Purpose
from schemas.chain import key_id, public_keys


@group()
def keys() -> None:
    """Rotate keys, and print the public ones.

    $ customs keys public > customs.pem
    $ customs keys rotate checkpoint
    """


@keys.command()
def public(here: Installation) -> None:
    """Print the public keys that verify checkpoints and exports, as PEM, the newest first.

    $ customs keys public > customs.pem
    """
    for key in public_keys(here.keys.ring("checkpoint")):
        click.echo(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode(), nl=False)
        warn(f"Key id {key_id(key)}")


@keys.command()
@click.argument("purpose", type=click.Choice(get_args(Purpose), case_sensitive=False))
def rotate(here: Installation, purpose: Purpose) -> None:
    """Make a new active key. The earlier ones stay, so that what they signed or sealed still opens.

    $ customs keys rotate checkpoint
    """
    here.keys.rotate(purpose)
    advice = (
        "Give auditors `customs keys public` again." if purpose == "checkpoint" else "Then restart Customs."
    )
    warn(f"Rotated. Copy {here.keys.folder / purpose}.json to any replica that has its own. {advice}")
