"""A clock that a test can move forward."""

import time


class MovableClock:
    def __init__(self):
        self._ahead = 0

    def advance(self, seconds):
        self._ahead += seconds

    def time(self):
        return time.time() + self._ahead

    def monotonic(self):
        return time.monotonic() + self._ahead
