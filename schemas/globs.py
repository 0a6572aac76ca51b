"""Globs in which `*` matches any text, `/` included, and `?` one character. Nothing else is special."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T")
Default = TypeVar("Default")

_WILDCARD = re.compile(r"[*?]")


def is_glob(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


class Globs(Generic[T]):
    """Values by name or glob. Exact names cost one look-up however many there are."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self._values = values
        # The most specific comes first: the one with the most literal text, then the first written.
        self._globs = sorted(filter(is_glob, values), key=lambda glob: -len(_WILDCARD.sub("", glob)))
        self._names = values.keys() - self._globs

    @cached_property
    def _matchers(self) -> list[tuple[str, Callable[[str], object]]]:
        # fnmatch's translation does not backtrack across stars.
        return [(g, re.compile(fnmatch.translate(g.replace("[", "[[]"))).match) for g in self._globs]

    @staticmethod
    def of(patterns: Iterable[str]) -> "Globs[None]":
        return Globs(dict.fromkeys(patterns))

    def matches(self, name: str) -> Iterator[tuple[str, T]]:
        """Each pattern that matches, with its value, from the most specific to the least."""
        if name in self._names:
            yield name, self._values[name]
        yield from ((glob, self._values[glob]) for glob, match in self._matchers if match(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def best(self, name: str) -> str | None:
        """The most specific pattern that matches."""
        if name in self._names:
            return name
        for glob, match in self._matchers:
            if match(name):
                return glob
        return None

    def get(self, name: str, default: Default) -> T | Default:
        """The value of the most specific pattern that matches."""
        return self._values[best] if self._values and (best := self.best(name)) is not None else default

    def __contains__(self, name: str) -> bool:
        return bool(self._values) and self.best(name) is not None


class Selection:
    """Names or globs, where one that starts with `!` excludes what it matches, whatever else does."""

    def __init__(self, patterns: Collection[str]) -> None:
        self.included = Globs.of(pattern for pattern in patterns if not pattern.startswith("!"))
        self.excluded = Globs.of(pattern[1:] for pattern in patterns if pattern.startswith("!"))

    def best(self, name: str) -> str | None:
        return None if name in self.excluded else self.included.best(name)

    def __contains__(self, name: str) -> bool:
        return self.best(name) is not None


def overlap(first: str, second: str) -> bool:
    """Whether some name matches both globs."""
    reachable = {(0, 0)}
    pending = [(0, 0)]
    while pending:
        i, j = pending.pop()
        a, b = first[i : i + 1], second[j : j + 1]
        steps = []
        if a == "*" or (b == "*" and a):
            steps.append((i + 1, j))
        if b == "*" or (a == "*" and b):
            steps.append((i, j + 1))
        if a and b and (a == b or "?" in (a, b)):
            steps.append((i + 1, j + 1))
        pending += [step for step in steps if step not in reachable]
        reachable.update(steps)
    return (len(first), len(second)) in reachable
