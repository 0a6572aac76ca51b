"""Reads the times and names that an operator types, in a command or in a form."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from schemas.config import Config
from schemas.errors import ConfigError

Model = TypeVar("Model", bound=BaseModel)

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_time(text: str, *, end: bool = False) -> datetime:
    """An age such as `2h`, an ISO time, or the start or `end` of an ISO date. Without an offset it is UTC."""
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text.strip()), time.max if end else time.min, UTC)
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time. Give an age (2h, 7d), a date (2027-01-31) or 2027-01-31T09:30:00Z"
        ) from None


def choose(noun: str, given: str | None, known: Collection[str]) -> str:
    """The name that was given or, where there is no choice, the only one."""
    if given is None and len(known) == 1:
        return next(iter(known))
    if given is None or given not in known:
        problem = f"there is no {noun} {given}" if given else f"say which {noun} with --{noun}"
        raise ConfigError(f"{problem}; the configuration has {', '.join(known) or 'none'}")
    return given


def validated(model: type[Model], given: Any) -> Model:
    """What was given as the model. Raises a ConfigError that names its first mistake."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        mistake = error.errors()[0]
        where = ".".join(str(part) for part in mistake["loc"] if not str(part).startswith("["))
        raise ConfigError(f"{where}: " * bool(where) + mistake["msg"].removeprefix("Value error, ")) from None


def routes_behind(config: Config, door: str) -> list[str]:
    """The routes that an endpoint fronts, or the route itself."""
    return config.endpoints[door].routes if door in config.endpoints else [door]


def usual_agent(config: Config, door: str) -> str:
    """An agent for a development token, where the routes leave no choice: a name that fits their one key."""
    keys = dict.fromkeys(
        agent for route in routes_behind(config, door) for agent in config.routes[route].agents
    )
    return choose("agent", None, keys).replace("*", "any").replace("?", "x")
