"""Starting and stopping real programs."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
CUSTOMS = str(BIN / "customs")


def missing(what):
    """Skips loudly on a user's machine, and fails in CI."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)


_handed_out = set()


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it before it is used."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 22_000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def eventually(check, seconds=60, what=None):
    """Returns the check's first truthy value."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or check}"
        time.sleep(0.1)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command, log, *, port=None, seconds=120, **options):
    """Runs a program in a process group of its own, with its output in the file `log`."""
    with Path(log).open("ab") as output:
        process = subprocess.Popen(
            [str(part) for part in command], stdout=output, stderr=output, start_new_session=True, **options
        )

    def ready():
        assert process.poll() is None, Path(log).read_text(errors="replace")[-4000:]
        return listening(port)

    try:
        if port:
            eventually(ready, seconds, f"{command[0]} on port {port}")
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def customs(*arguments, code=0, stdin=None, **options):
    """Runs the installed command, and checks its exit code."""
    done = subprocess.run(
        [CUSTOMS, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=180, **options
    )
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
