"""What every command shares: the -c option, the installation that it names, and examples in its help."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import uvloop

from console.parsing import usual_agent
from infra.config_file import load_config
from infra.keys import Keys
from infra.logs import configure_logging
from infra.store import Store, open_store
from schemas.config import Config


class Installation:
    """The configuration file that -c names, and what it leads to. Each part is opened on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def config(self) -> Config:
        return load_config(self.path)

    @property
    def keys(self) -> Keys:
        return Keys(self.config)

    def token(self, door: str, person: str, agent: str | None, hours: float, **claims: Any) -> str:
        """Mints a development token for a route or an endpoint."""
        from gateway.identity.development import mint

        url, agent = self.config.resource_uri(door), agent or usual_agent(self.config, door)
        return mint(self.keys.ring("development")[0], url, person, agent, int(hours * 3600), **claims)

    @contextmanager
    def store(self) -> Iterator[Store]:
        """Opens the store. If the stack is stopped, what its journals still hold is stored first."""
        from processors.runners.embedded import catch_up

        configure_logging()
        catch_up(self.config)
        with open_store(self.config) as store:
            yield store


def _with_examples(text: str) -> str:
    """Help text in which the closing lines that start with `$` stand under a heading, and are not wrapped."""
    prose, *examples = inspect.cleandoc(text).split("\n$ ")
    heading = f"\n\b\nExample{'s' * (len(examples) > 1)}:" if examples else ""
    return "\n  ".join([prose + heading, *examples])


class Command(click.Command):
    """A command that gets its installation as the argument `here`. It may be a coroutine."""

    def __init__(self, *, params: list[click.Parameter], help: str, **settings: Any) -> None:
        config = click.Option(
            ["-c", "--config", "here"],
            type=click.Path(dir_okay=False, path_type=Path),
            callback=lambda context, option, path: Installation(path),
            default="customs.yaml",
            show_default=True,
            metavar="FILE",
            help="The configuration file.",
        )
        super().__init__(params=[config, *params], help=_with_examples(help), **settings)

    def invoke(self, ctx: click.Context) -> Any:
        result = super().invoke(ctx)
        return uvloop.run(result) if inspect.iscoroutine(result) else result


class Group(click.Group):
    command_class = Command

    def __init__(self, *, help: str, **settings: Any) -> None:
        super().__init__(help=_with_examples(help), **settings)


command = functools.partial(click.command, cls=Command)
group: Callable[..., Callable[[Callable[[], None]], Group]] = functools.partial(click.group, cls=Group)
