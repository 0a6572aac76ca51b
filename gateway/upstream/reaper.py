"""Kills the gateway's children when the gateway ends, however it does. It is run as a program of its own.

Each line of its input is a process group to kill then, or one to forget if it is negative.
"""

import os
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups = set()
    for group in map(int, sys.stdin):
        groups.add(group) if group > 0 else groups.discard(-group)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
