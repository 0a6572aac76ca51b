"""`customs`, noting which keys it reads from which version of its configuration. Give the notes' path first.

The file's first line names its version. Sections of different versions are unequal, so to the program every
key has changed. In version 2, each key that needs a restart holds a value that nothing can use.
SIGUSR1 notes the sections of version 1 that the program still holds.
"""

import functools
import gc
import signal
import sys
import time
import weakref
from pathlib import Path

from console.cli import main
from infra import config_file
from schemas.config import Config, restart
from schemas.config.base import Section

notes = Path(sys.argv.pop(1)).open("a", buffering=1)  # noqa: SIM115
load, old_sections = config_file.load, []


@functools.cache
def note(second, *words):
    notes.write(f"{second} {' '.join(words)}\n")


def tag(value, version, path):
    if isinstance(value, Section):
        object.__setattr__(value, "__pydantic_private__", {"place": (version, path)})
        if version == "1" and path:
            old_sections.append((path, weakref.ref(value)))
        for name, inner in list(vars(value).items()):
            if path + name not in restart.NEEDS_RESTART:
                tag(inner, version, f"{path}{name}.")
            elif version == "2":
                vars(value)[name] = object()
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            tag(inner, version, f"{path}*.")


def tagging_load(path, model):
    version, config = path.read_text().split()[1], load(path, model)
    tag(config, version, "")
    return config


def noting_read(section, name):
    read = functools.partial(object.__getattribute__, section)
    if name in type(section).__pydantic_fields__ and sys._getframe(1).f_code.co_filename != restart.__file__:
        version, path = (read("__pydantic_private__") or {}).get("place", ("", ""))
        if version and path + name not in restart.NEEDS_RESTART:
            note(int(time.time()), version, path + name)
    return read(name)


def note_survivors(*_):
    """A command may hold the configuration that it started with, so that does not count as holding."""
    gc.unfreeze()
    for root in (it for it in gc.get_objects() if type(it) is Config):
        if (root.__pydantic_private__ or {}).get("place") == ("1", ""):
            vars(root).update({name: None for name in vars(root) if not is_fixed(name)})
    gc.collect()
    note(0, "held", ",".join(sorted({path for path, section in old_sections if section()})) or "nothing")


def is_fixed(name):
    return any(name == key.partition(".")[0] for key in restart.NEEDS_RESTART)


config_file.load, Section.__getattribute__ = tagging_load, noting_read
signal.signal(signal.SIGUSR1, note_survivors)
main()
