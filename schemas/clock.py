"""The clock that code is given, so that a test can move it. The `time` module is the real one."""

from typing import Protocol


class Clock(Protocol):
    def time(self) -> float:
        """Seconds since the epoch."""

    def monotonic(self) -> float:
        """Seconds from an arbitrary start, which never go back."""
