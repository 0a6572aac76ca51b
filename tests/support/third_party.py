"""Other people's programs, each installed once into a cache outside the checkout.

The servers need an environment of their own: MotherDuck's and Faust's requirements conflict.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.programs import need

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "customs-tests"

PYTHON_PACKAGES = [
    "mcp==2.4.1",
    "mcp-server-motherduck==1.1.0",
    "excel-mcp-server==2.2.2",
    "mcp-server-git==2026.10.19",
    "GitPython==3.1.62",  # later releases need a newer Git than Debian 12 has
    "fastmcp==4.2.12",
]
NODE_PACKAGES = [
    "node@22.24.0",  # the conformance suite needs 22
    "@modelcontextprotocol/conformance@0.2.0-alpha.12",
    "@modelcontextprotocol/client@2.6.0",
    "@modelcontextprotocol/sdk@1.32.3",
    "@modelcontextprotocol/server-everything@2026.8.31",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "@modelcontextprotocol/server-memory@2026.8.31",
]


def cached(name, contents, install):
    """The folder that `install(folder)` has filled, for this list of contents."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            install(folder)
            (folder / ".complete").touch()
    return folder


def run(*command, cwd=None):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def python_bin():
    """The `bin` folder of the environment that holds the Python servers."""

    def install(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", "--no-compile", *PYTHON_PACKAGES)

    return cached("python", [sys.version, *PYTHON_PACKAGES], install) / "bin"


def node_folder():
    """The folder whose `node_modules` holds Node 22 and the TypeScript programs."""
    need("npm")

    def install(folder):
        run("npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *NODE_PACKAGES)

    return cached("node", NODE_PACKAGES, install)
