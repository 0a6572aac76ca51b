"""Wrote the bundles in `bundles/`. They pin format 1: add new ones beside them, and never write them again.

python -m tests.processors.evidence.make_bundles FOLDER
"""

import json
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

from schemas import chain
from schemas.chain import DAY_US, Signer
from tests.support.programs import customs
from tests.support.trail import open_trail


def changed(line, **fields):
    return json.dumps(json.loads(line) | fields, separators=(",", ":")).encode() + b"\n"


def relinked(lines, name, start):
    """Edits one record, and makes every later link fit."""
    previous = None
    for line in lines:
        fields = json.loads(line)
        if fields.get("chain") == name and fields["seq"] >= start:
            record = (
                fields["record"].replace("get_customer", "get_weather")
                if fields["seq"] == start
                else fields["record"]
            )
            previous = chain.link(
                previous, bytes.fromhex(name), fields["seq"], sha256(record.encode()).digest()
            )
            line = changed(line, record=record, hash=previous.hex())
        elif fields.get("chain") == name:
            previous = bytes.fromhex(fields["hash"])
        yield line


def exchanged(bundle, whole, name):
    """Withholds one of the records shown, and shows one of those withheld."""
    lines = {key: n for n, line in enumerate(bundle) for key in json.loads(line) if name.encode() in line}
    shown, withheld = json.loads(bundle[lines["record"]]), json.loads(bundle[lines["digest"]])
    digest = {"chain": name, "seq": shown["seq"], "digest": sha256(shown["record"].encode()).hexdigest()}
    record = next(
        line for line in whole if json.loads(line).items() >= {"chain": name, "seq": withheld["seq"]}.items()
    )
    swaps = {lines["record"]: json.dumps(digest).encode() + b"\n", lines["digest"]: record}
    return [swaps.get(n, line) for n, line in enumerate(bundle)]


def make(trail):
    # Long ago, so that the anchor is old enough by any clock that runs the tests.
    trail.behind = 1500 * DAY_US
    trail.calls(1, "old")
    marks = []
    for person in ("ada", "bob", "eve", "ada"):
        trail.behind = (1000 - len(marks)) * DAY_US
        marks.append(trail.now())
        trail.calls(1, person, result=b'{"email":"[CUSTOMS-REDACTED:email]","note":"\xc3\xa9"}')
    trail.calls(1, "bob", source="b")
    trail.keys.rotate("checkpoint")
    trail.erase(person="eve")
    trail.tick()
    trail.append(b"not an event")
    good, name = trail.export(), trail.chain()

    def at(seq):
        return next(
            n
            for n, line in enumerate(good)
            if json.loads(line).get("chain") == name and json.loads(line)["seq"] == seq
        )

    def instead(seq, *lines):
        return [*good[: at(seq)], *lines, *good[at(seq) + 1 :]]

    line, own = (
        json.loads(good[at(4)]),
        [n for n, text in enumerate(good) if n and name.encode() in text.split(b"source")[0]],
    )
    ranged = trail.export(since=marks[1] - DAY_US // 2, until=marks[2] + DAY_US // 2)
    hers = trail.export(person="ada")
    yield from {
        "good": good,
        "good-range": ranged,
        "good-person": hers,
        "deleted-record.exchanged": exchanged(ranged, trail.export(), name),
        "malformed-bundle.repeated-key": instead(4, b'{"record":"{}",' + good[at(4)][1:]),
        "bad-signature.further-field": [*good[:-1], changed(good[-1], record="{}")],
        "good-no-bodies": trail.export(bodies=False),
        "edited-record": instead(4, changed(good[at(4)], record=line["record"].replace("bob", "eve"))),
        "edited-body": instead(4, changed(good[at(4)], body=line["body"].replace("{}", "[]"))),
        "removed-body": instead(
            4, json.dumps({k: v for k, v in line.items() if k != "body"}).encode() + b"\n"
        ),
        "deleted-record": instead(4),
        "deleted-record.withheld": instead(
            4,
            json.dumps(
                {"chain": name, "seq": 4, "digest": sha256(line["record"].encode()).hexdigest()}
            ).encode()
            + b"\n",
        ),
        "reordered-records": [*good[: at(4)], good[at(5)], good[at(4)], *good[at(5) + 1 :]],
        "cut-tail": [text for n, text in enumerate(good) if n not in own or n < at(8)],
        "missing-chain": [text for n, text in enumerate(good) if n not in own],
        "false-expiry": [text for n, text in enumerate(good) if n not in own or n >= at(4) - 1],
        "rewritten-chain": list(relinked(good, name, 4)),
        "wrong-key": [Signer(bytes(32)).sign("bundle").encode() + b"\n", *good[1:]],
        "bad-signature": [good[0].replace(b'bodies\\":true', b'bodies\\":false'), *good[1:]],
        "malformed-bundle": instead(4, good[at(4)][:80] + b"\n"),
    }.items()
    trail.calls(1)
    yield "later-checkpoints", [f"{each.signed}\n".encode() for each in trail.kept()]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_trail(Path(scratch), "evidence: {retention_days: 200}") as trail,
    ):
        for name, lines in make(trail):
            (folder / f"{name}.jsonl").write_bytes(b"".join(lines))
        (folder / "keys.pub").write_text(customs("keys", "public", "-c", trail.path).stdout)
