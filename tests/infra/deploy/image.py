"""Replays the Dockerfile without Docker: each stage is a folder, and each RUN has a bare environment."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from tests.support.programs import missing

ROOT = Path(__file__).parents[3]
_FOLDERS = ("/opt/uv", "/opt/customs", "/source", "/var/lib/customs", "/etc/customs")
# What stands for the base image.
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/passwd", "/etc/hosts", "/etc/ssl", sys.base_prefix)
# How this machine reaches its package index.
_INHERITED = re.compile(r"(PIP|UV|SSL)_\w+|\w+_CA_BUNDLE|(HTTPS?|NO)_PROXY", re.IGNORECASE)


def moved(text, paths):
    """The text, with each of the absolute paths replaced by the one that stands for it."""
    choices = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./-])({choices})(?![\w-])", lambda match: str(paths[match[1]]), text)


def instructions():
    text = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "infra/deploy/Dockerfile").read_text())
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line]


def in_context(path):
    """By .dockerignore, whose last pattern to match the path or a folder above it decides."""
    included, names = True, [name.as_posix() for name in (path, *path.parents[:-1])]
    for line in re.findall(r"(?m)^[^#\n].*", (ROOT / ".dockerignore").read_text()):
        pattern = line.removeprefix("!")
        if pattern.startswith("**/"):
            matches = any(fnmatch(part, pattern[3:]) for part in path.parts)
        else:
            matches = any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for name in names)
        included = line.startswith("!") if matches else included
    return included


@dataclass
class Image:
    paths: dict
    env: dict
    workdir: str = "/"
    user: str = "0"


@functools.cache
def _can_confine():
    trial = ["bwrap", "--unshare-user", "--ro-bind", "/", "/", "true"]
    return shutil.which("bwrap") and subprocess.run(trial, capture_output=True).returncode == 0


def confined(command, *, user, workdir, read_only, writable):
    """The command as a container runs it: as a user with no passwd entry, under a read-only root.

    `read_only` and `writable` map each path inside to one on this machine. The network is this machine's.
    """
    if not _can_confine():
        missing("bubblewrap, and the right to make user namespaces")
    uid, gid = user.split(":")
    words = [shutil.which("bwrap"), "--unshare-user", "--uid", uid, "--gid", gid, "--die-with-parent"]
    words += ["--dev", "/dev", "--bind", "/proc", "/proc"]
    mounts = [("--ro-bind-try", path, path) for path in _SYSTEM]
    mounts += [("--ro-bind", outside, inside) for inside, outside in read_only.items()]
    mounts += [("--bind", outside, inside) for inside, outside in writable.items()]
    for mount in sorted(mounts, key=lambda mount: str(mount[2])):  # a folder before those inside it
        words += mount
    return [*map(str, words), "--remount-ro", "/", "--chdir", workdir, "--", *command]


def build(folder):
    """Every stage shares the folder, since a virtual environment cannot be moved."""
    paths = {name: folder / name.lstrip("/") for name in _FOLDERS}
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(Path(sys.executable).resolve())
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    inherited["HOME"] = str(Path.home())  # for the installers' caches and settings
    carried = set()
    for word, rest in instructions():
        rest = moved(rest, paths)
        match word:
            case "FROM":
                image = Image(paths, {"PATH": f"{folder}/bin:/usr/bin:/bin"})
            case "ARG" | "ENV":
                pairs = shlex.split(rest.replace("$PATH", image.env["PATH"]))
                image.env |= dict(pair.split("=", 1) for pair in pairs)
            case "WORKDIR":
                Path(rest).mkdir(parents=True, exist_ok=True)
                image.workdir = rest
                if carried:  # by the last stage
                    carried.add(Path(rest))
            case "COPY" if rest == ". .":
                shutil.copytree(ROOT, image.workdir, ignore=_ignored, dirs_exist_ok=True)
            case "COPY":
                *_, source, target = rest.split()
                assert rest.startswith("--from=build") and source == target and Path(source).exists()
                carried.add(Path(source))
            case "RUN":
                subprocess.run(rest, shell=True, check=True, cwd=image.workdir, env=inherited | image.env)
            case "USER":
                image.user = rest
            case _:
                assert word == "CMD", f"{word} is not replayed"
    for left_behind in set(paths.values()) - carried:
        shutil.rmtree(left_behind)
    return image


def _ignored(folder, names):
    return [name for name in names if not in_context(Path(folder, name).relative_to(ROOT))]
