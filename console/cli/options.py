"""Options that several commands share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from console.operator import local_user
from console.parsing import parse_time
from schemas.config import HostPort

TOKEN_HOURS = 8

Function = Callable[..., Any]


class Parsed(click.ParamType):
    """The type of an option whose text `parse` reads, raising ValueError with the reason if it cannot."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


TIME = Parsed("time", parse_time)
UNTIL = Parsed("time", functools.partial(parse_time, end=True))
ADDRESS = Parsed("HOST:PORT", lambda text: text and HostPort.parse(text) and text)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

since_option = click.option(
    "--since", type=TIME, help="From this time: an age (2h, 7d), a date or an ISO time."
)


def keyword(*names: str, among: Sequence[str], **settings: Any) -> Callable[[Function], Function]:
    """An option that takes one of some words, in any letter case."""
    return click.option(*names, type=click.Choice(among, case_sensitive=False), show_default=True, **settings)


def formats(*further: str, help: str = "How to print the rows.") -> Callable[[Function], Function]:
    among = ["table", "jsonl", "csv", *further]
    return keyword("--format", "output_format", among=among, default="table", help=help)


format_option = formats()


def pairs(texts: Sequence[str], separator: str) -> dict[str, str]:
    """The names and values of a repeated option."""
    if not all(separator in text for text in texts):
        raise click.UsageError(f"give each as NAME{separator}VALUE")
    return {name.strip(): value.strip() for name, _, value in (it.partition(separator) for it in texts)}


def together(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    """One decorator that adds all these options, in this order."""
    return lambda function: functools.reduce(lambda inner, option: option(inner), reversed(options), function)


token_options = together(
    click.option("--person", default=local_user, show_default="your user name", help="Who the token is for."),
    click.option("--agent", help="Its agent. Needed if the routes name several."),
    click.option(
        "--hours",
        type=click.FloatRange(0, 24 * 366),
        default=TOKEN_HOURS,
        show_default=True,
        help="Its life.",
    ),
)


def entitlement_options(function: Function) -> Function:
    """Adds the options for what a token holds beside its person and agent."""
    for noun in ("role", "group", "scope"):
        text = f"A {noun} that the token holds. May be repeated."
        function = click.option(f"--{noun}", f"--{noun}s", f"{noun}s", multiple=True, help=text)(function)
    return function


def time_range(function: Function) -> Function:
    """Adds --since and --until, and gathers the options that choose calls into the argument `which`."""
    from console.services.queries import Filter

    @since_option
    @click.option("--until", type=UNTIL, help="Up to this time. A date means the end of that day, in UTC.")
    @functools.wraps(function)
    def gather(**options: Any) -> Any:
        which = Filter(**{field.name: options.pop(field.name, None) for field in dataclasses.fields(Filter)})
        if which.since and which.until and which.since > which.until:
            raise click.UsageError("--since is later than --until")
        return function(which=which, **options)

    return gather
