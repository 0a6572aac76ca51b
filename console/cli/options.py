"""Options that several commands share."""

import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import click

from schemas.errors import ConfigError

Command = TypeVar("Command", bound=Callable[..., Any])

config_option = click.option(
    "-c",
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="customs.yaml",
    show_default=True,
    metavar="FILE",
    help="The configuration file.",
)

format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "jsonl", "csv"], case_sensitive=False),
    default="table",
    show_default=True,
    help="How to print the rows.",
)

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_time(text: str) -> datetime:
    """An age such as `2h`, an ISO date or an ISO time. One without an offset is UTC."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time. Give an age (2h, 7d), a date (2027-01-31) or 2027-01-31T09:30:00Z"
        ) from None


class Time(click.ParamType):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        try:
            return value if isinstance(value, datetime) else parse_time(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def entitlement_options(function: Command) -> Command:
    """What a token holds beside its person and agent."""
    for noun in ("role", "group", "scope"):
        text = f"A {noun} that the token holds. May be repeated."
        function = click.option(f"--{noun}", f"{noun}s", multiple=True, help=text)(function)
    return function


def choose(noun: str, given: str | None, known: Collection[str]) -> str:
    """The name that was given or, where there is no choice, the only one."""
    if given is None and len(known) == 1:
        return next(iter(known))
    if given is None or given not in known:
        problem = f"there is no {noun} {given}" if given else f"say which {noun} with --{noun}"
        raise ConfigError(f"{problem}; the configuration has {', '.join(known) or 'none'}")
    return given
