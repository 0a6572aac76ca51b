"""A real PostgreSQL on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import eventually, free_port, missing, running

_databases = itertools.count()


class Postgres:
    def __init__(self, port=None, password="a-password-for-tests"):
        found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
        self.bin = Path(found[0] or missing("PostgreSQL")).resolve().parent
        self.port, self.password = port or free_port(), password
        self._as = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}  # it refuses to run as root

    @contextlib.contextmanager
    def running(self):
        with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as self._process:
            self.folder, self.log = Path(name), Path(name, "log")
            (self.folder / "password").write_text(self.password)
            if self._as:
                shutil.chown(name, "nobody")
            options = ["-U", "customs", "-A", "scram-sha-256", "--pwfile", f"{name}/password", "--no-sync"]
            subprocess.run(
                [self.bin / "initdb", *options, f"{name}/data"], check=True, capture_output=True, **self._as
            )
            self._start()
            yield self

    def _start(self):
        settings = ["-h", "127.0.0.1", "-p", self.port, "-k", "", "-F", "-c", "log_statement=all"]
        command = [self.bin / "postgres", "-D", self.folder / "data", *settings]
        process = self._process.enter_context(running(command, self.log, port=self.port, **self._as))
        self._process.callback(process.send_signal, signal.SIGINT)  # it does not wait for its clients then
        eventually(lambda: self.tool("pg_isready", "-d", self.url(), check=False).returncode == 0)

    @contextlib.contextmanager
    def away(self):
        self._process.close()
        try:
            yield
        finally:
            self._start()

    def url(self, database="postgres"):
        return f"postgresql://customs:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, name=None):
        name = name or f"customs{next(_databases)}"
        self.tool("psql", self.url(), "-c", f"CREATE DATABASE {name}")
        return self.url(name)

    def tool(self, name, *arguments, check=True, **options):
        return subprocess.run([self.bin / name, *arguments], check=check, capture_output=True, **options)

    def queries(self):
        """How many statements it has run, apart from the background's looks for news."""
        lines = self.log.read_text(errors="replace").splitlines()
        ran = [line for line in lines if "LOG:  execute" in line or "LOG:  statement" in line]
        return sum("key >= $1" not in line and line[-13:] != "expires <= $1" for line in ran)
