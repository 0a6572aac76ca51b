"""Verifies a bundle from its lines and public keys alone."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from processors.evidence.verifier import Report, Verifier, authentic
from schemas.bundle import Damage, Header, Items, read_link
from schemas.chain import Checkpoint, Erasures, Trust
from schemas.events import MALFORMED


def verify_bundle(
    lines: Iterable[bytes],
    trust: Trust,
    kept: Iterable[Checkpoint] = (),
    progress: Callable[[int], None] = lambda done: None,
) -> Report:
    """Stops at the first damage."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    try:
        with authentic("the first line"):  # V1
            header = Header.open(next(numbered, (0, b""))[1].removeprefix(b"\xef\xbb\xbf"), trust)
    except Damage as damage:
        return Report(damage=[damage])
    verifier = Verifier(kept, bodies=header.bodies, progress=progress)
    report = verifier.report
    report.person, report.since, report.until = header.person, header.since, header.until
    report.exported = header.time
    try:
        _verify_chains(header, _items(numbered, trust, verifier.erasures), verifier)
    except Damage as damage:
        report.damage.append(damage)
    report.note_breaks()
    return report


def _verify_chains(header: Header, items: Items, verifier: Verifier) -> None:
    report = verifier.report
    for chain, group in itertools.groupby(items, key=lambda item: item.chain):
        if chain not in header.chains or chain in report.ends:
            raise Damage("reordered records", "the header gives this chain no place here", chain[:32])
        promised = header.chains[chain]
        shown, span = verifier.chain(chain, str(promised["source"]), group)
        end = report.ends[chain].seq
        if report.unsigned or end != promised["end"]:  # V7
            raise Damage(
                "cut tail", f"the header promises a checkpoint at seq {promised['end']}", chain, end + 1
            )
        if shown != promised["records"]:
            raise Damage(
                "deleted record", f"it shows {shown} of the header's {promised['records']} records", chain
            )
        if header.person is None and shown and span != range(promised["from"], promised["from"] + shown):
            raise Damage("deleted record", "it shows other records than the header promises", chain)
    verifier.require(header.chains, report.ends)
    if header.person is None:
        verifier.require((chain for end in report.ends.values() for chain in end.chains), report.ends)
        kept = [
            each
            for each in itertools.chain(*verifier.kept.values())
            if each.time <= (header.until or each.time)
        ]
        verifier.require((chain for each in kept for chain in each.chains), report.ends)
        if report.withheld and header.since is None and header.until is None:
            raise Damage("deleted record", f"{report.withheld} records are given only by their digests")


def _refuse_repeats(members: list[tuple[str, Any]]) -> None:
    """Another reader might take the other of two members with one name."""
    if len(dict(members)) < len(members):
        raise ValueError


def _items(numbered: Iterator[tuple[int, bytes]], trust: Trust, erasures: Erasures) -> Items:
    for number, line in numbered:
        try:
            fields = orjson.loads(line)
            if orjson.dumps(fields) != line.rstrip():
                json.loads(line, object_pairs_hook=_refuse_repeats)
            if "statement" not in fields:
                yield read_link(fields)
                continue
            kind, signed = orjson.loads(fields["statement"])["type"], line.decode().strip()
        except MALFORMED:
            cut = "" if line.endswith(b"\n") else "; the file may have been cut short"
            raise Damage(
                "malformed bundle", f"line {number} is no record, digest or statement{cut}"
            ) from None
        with authentic(f"line {number}"):  # V2
            if kind == "erasure":
                erasures.learn(signed, trust)
            else:
                yield Checkpoint.open(signed, trust)
