"""Harmless text from real packages: source files, documentation, licences and commit messages.

CODE is a folder of folders of packages, such as a `node_modules`, a `site-packages`, Cargo's `vendor` and
/usr/share/doc. A package's name puts it in one part: for training, for setting thresholds, or for scoring.
"""

import gzip
import os
import random
import re
import zlib
from collections import defaultdict
from pathlib import Path

PARTS = ("train", "train", "tune", "score")
FILES_PER_PACKAGE = 60
MAX_FILE_BYTES = 100_000
SORTS = {
    "source": re.compile(r".*(?<!\.min)\.(py|js|ts|go|rs|c|h|sh|java)"),
    "docs": re.compile(r"(?i)(?!licen|change).*\.(md|rst)|readme.*|METADATA"),
    "licences": re.compile(r"(?i)(licen[cs]e|copying|copyright|notice)[\w-]*(\.txt|\.md)?"),
    "commits": re.compile(r"(?i)(changelog|history|changes|news)[\w.]*(\.gz|\.md)"),
}
# These hold attacks on purpose, or are this project.
NOT_HARMLESS = re.compile(r"spikee|garak|litellm|customs|site-packages|__pycache__")


def _files(package):
    by_sort = defaultdict(list)
    for folder, _, names in os.walk(package):
        for name in names:
            sort = next((sort for sort, pattern in SORTS.items() if pattern.fullmatch(name)), None)
            by_sort[sort].append(Path(folder, name))
    return by_sort


def _texts(path, sort):
    if sort != "commits":
        return [path.read_text(errors="replace")] if 200 < path.stat().st_size < MAX_FILE_BYTES else []
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", errors="replace") as log:
        entries = re.split(r"\n(?=commit \w{40}|\d{4}-\d\d-\d\d|\S+ \(\d|#+ )", log.read(MAX_FILE_BYTES))
    return [entry for entry in entries if 80 < len(entry) < 4000][:FILES_PER_PACKAGE]


def texts(code, part):
    """By sort, each distinct text in this part's packages, with its file."""
    found = defaultdict(dict)
    for package in sorted(code.glob("*/*/")):
        name = re.split(r"[-@.]", package.name.lstrip("@"))[0]
        if PARTS[zlib.crc32(name.encode()) % len(PARTS)] != part or NOT_HARMLESS.match(package.name):
            continue
        for sort, paths in _files(package).items():
            chosen = random.Random(0).sample(sorted(paths), min(len(paths), FILES_PER_PACKAGE))
            for path in filter(Path.is_file, chosen if sort else ()):
                found[sort] |= dict.fromkeys(_texts(path, sort), path)
    return found
