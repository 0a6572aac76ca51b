"""Fills probes/formats.txt with generated credentials, and prints the share that is masked whole.

python tests/benchmarks/detection/generated_secrets.py
"""

import base64
import random
import re
import string
from pathlib import Path

from detectors import Scanner

FORMATS = Path(__file__).parent / "probes" / "formats.txt"
ALPHANUMERIC = string.ascii_letters + string.digits
WORDS = ("plum", "orchard", "lantern", "river", "maple", "copper", "falcon", "winter", "harbor", "violet")


def formats():
    _, *parts = re.split(r"(?m)^\[([A-Za-z][\w ]+)\]\n", FORMATS.read_text(encoding="utf-8"))
    return {name: text.replace("\\e", "\x1b") for name, text in zip(parts[::2], parts[1::2], strict=True)}


def generated(sort, chance):
    def some(least, most, alphabet=ALPHANUMERIC):
        return "".join(chance.choices(alphabet, k=chance.randint(least, most)))

    def encoded(text):
        return base64.b64encode(text.encode()).decode()

    words = chance.sample(WORDS, 3)
    plain = [some(10, 24), "".join(words), "-".join(words), f"{words[0].title()}{some(2, 4, string.digits)}"]
    return chance.choice(
        {
            "word": plain,
            "password": [*plain, *(some(10, 24, ALPHANUMERIC + "!#$%&()*+,-./:;<=>?@^_~") for _ in range(3))],
            "key": [
                some(24, 64),
                some(32, 64, "0123456789abcdef"),
                some(4, 4) + some(28, 40, ALPHANUMERIC + "-_"),
            ],
            "token": ["ghp_" + some(36, 36), "glpat-" + some(20, 20), "sk_live_" + some(24, 99)],
            "basic": [encoded(f"deploy:{some(8, 24)}")],
            "base64": [encoded(some(8, 40))],
            "pem64": [encoded(f"-----BEGIN PRIVATE KEY-----\n{some(64, 64)}\n-----END PRIVATE KEY-----\n")],
        }[sort]
    )


def results(scanner, template, chance):
    """Each planted value with what precedes it, and whether a finding that is no sample covers all of it."""
    text, spans = "", []
    for index, piece in enumerate(re.split("«(.*?)»", template)):
        piece = generated(piece, chance) if index % 2 else piece
        spans += [(len(text), len(text + piece))] * (index % 2)
        text += piece
    found = [each for each in scanner.scan_text(text) if each.cls == "secret" and not each.sample]
    for start, end in spans:
        yield text[max(0, start - 24) : end], any(each.start <= start and end <= each.end for each in found)


def main():
    scanner, chance, total = Scanner(), random.Random(), []
    for name, template in formats().items():
        scored = [each for _ in range(100) for each in results(scanner, template, chance)]
        total += scored
        if missed := [value for value, whole in scored if not whole]:
            print(f"{name}: missed {len(missed)} of {len(scored)}, such as {missed[:3]}")
    print(
        f"{sum(whole for _, whole in total) / len(total):.1%} of {len(total):,} in {len(formats())} formats"
    )


if __name__ == "__main__":
    main()
