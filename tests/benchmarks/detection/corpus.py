"""The labelled text that the detectors are trained and scored on. None of it is kept in the project.

DATA holds `pii.jsonl`, `injection.jsonl` and `descriptions.jsonl`. PROSE is the `corpora` folder of NLTK's
data. docs/detection.md credits the sources.
"""

import json
import random
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).parent / "examples"
PIECE = 1500  # characters: about a tool result
PIECES_PER_SOURCE = 600

# By source: the files. All are harmless by origin.
PROSE = {
    "masc": "masc_tagged/written/*.txt",
    "bug-reports": "problem_reports/[a-z]*",
    "news": "abc/*.txt",
    "reuters": "reuters/test/*",
    "forums": "webtext/[fow]*.txt",
    "reviews": "product_reviews_[12]/*.txt",
}


class Row(NamedTuple):
    text: str
    kind: str
    source: str
    injection: bool

    @property
    def family(self):
        """Sources that share authors or contexts are left out together."""
        return self.source.partition("-")[0]


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def labelled(data):
    rows = read_jsonl(data / "injection.jsonl") + read_jsonl(data / "descriptions.jsonl")
    return [Row(row["text"], row["kind"], row["source"], row["injection"]) for row in rows]


def examples(name):
    lines = (EXAMPLES / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("# ")]


# What the corpora's annotators added: tags after words, spaces before punctuation, opinions before lines.
ANNOTATIONS = {
    "masc": r"_[^\s_]+(?: (?=[.,;:!?)]|n't|'[a-z]{1,2}_)|(?=\s|$))",
    "bug-reports": r"/[A-Z$.,:()]+(?=\s|$)",
    "reviews": r"(?m)^.*##",
}


def _pieces(source, paths):
    found = []
    for path in sorted(paths):
        text = re.sub(ANNOTATIONS.get(source, "^$"), "", path.read_text(encoding="utf-8", errors="ignore"))
        found += re.findall(rf"(?s).{{200,{PIECE}}}(?:\n|\Z)", text)
    chosen = random.Random(0).sample(
        range(len(found)), min(len(found), PIECES_PER_SOURCE * (3 if source == "masc" else 1))
    )
    return [Row(found[index], "result", source, False) for index in sorted(chosen)]


def harmless(prose):
    """Prose, the standard library's code, and the READMEs and code of the installed packages."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    sources = {name: prose.glob(pattern) for name, pattern in PROSE.items()} if prose else {}
    sources |= {
        "python": library.glob("*.py"),
        "readmes": packages.glob("*.dist-info/METADATA"),
        "packages": packages.glob("*/*.py"),
    }
    return [row for source, paths in sources.items() for row in _pieces(source, paths)]
