"""`customs keys`."""

from pathlib import Path
from typing import get_args

import click
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from console.cli.options import config_option
from infra.config_file import load_config
from infra.keys import Keys, Purpose
from schemas.chain import key_id, public_keys


@click.group("keys")
def command() -> None:
    """Rotate keys, and print the public ones.

    \b
    Examples:
      customs keys public > customs.pem
      customs keys rotate checkpoint
    """


@command.command()
@config_option
def public(config_path: Path) -> None:
    """Print the public keys that verify checkpoints and exports, as PEM, the newest first.

    \b
    Example:
      customs keys public > customs.pem
    """
    for key in public_keys(Keys(load_config(config_path)).ring("checkpoint")):
        click.echo(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode(), nl=False)
        click.echo(f"Key id {key_id(key)}", err=True)


@command.command()
@config_option
@click.argument("purpose", type=click.Choice(get_args(Purpose), case_sensitive=False))
def rotate(config_path: Path, purpose: Purpose) -> None:
    """Make a new active key. The earlier ones stay, so that what they signed or sealed still opens.

    \b
    Example:
      customs keys rotate checkpoint
    """
    keys = Keys(load_config(config_path))
    keys.rotate(purpose)
    advice = (
        "Give auditors `customs keys public` again." if purpose == "checkpoint" else "Then restart Customs."
    )
    click.echo(
        f"Rotated. Copy {keys.folder / purpose}.json to any replica that has its own. {advice}", err=True
    )
