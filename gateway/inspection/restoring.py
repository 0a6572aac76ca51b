"""Puts real values back in place of the stand-ins in a request, or refuses it.

A stand-in is restored if it is going back where it came from, or if it is a pseudonym that the tool may
receive. Going back must not unmask it, so the detectors have to find the value again in its new place.
"""

import base64
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from detectors import Finding
from detectors.decoding import DecodedMessage, as_read, json_string
from detectors.masking import Depths, blob_text, escaped
from gateway.inspection.edits import Edit, left_in_place
from gateway.inspection.stand_ins import Hidden, StandIns, between_quotes
from gateway.refusal import Refusal
from schemas.classes import PSEUDONYM_RESTORED, SEAL_RESTORED

MAX_RESTORED: Final = 20_000  # distinct values in one call
MAX_RESTORED_CHARACTERS: Final = 2 * 1024 * 1024  # in those values together
MAX_GROWTH_BYTES: Final = 4 * 1024 * 1024  # a compressed stand-in is shorter than its value

_KEY_BEFORE = re.compile(rb'"([^"\\]{1,200})"\s*:\s*\Z')
# An argument that holds a file's text, or part of it.
_TEXT_ARGUMENT = re.compile(
    rb'(?i:contents?|text|str|string|body|data|patch|diff|source|code)"\s*:\s*"((?:[^"\\]++|\\.)*+)'
)
_TEXT_BLOCK = b'{"text":"'
_NEARBY = 400
_UNSEEN_LEVELS = 4

Scan = Callable[[bytes], list[Finding]]


class Terms(Struct, frozen=True):
    """What the receiving tool is, and may get."""

    receives: Collection[str] = ()  # the classes whose pseudonyms it may receive
    keeps: Collection[str] = ()  # the classes that it is to get as pseudonyms
    outbound: bool = False
    takes_base64: bool = False
    text_arguments: Collection[str] = ()  # which its schema allows to be nothing but text
    edits: Sequence[Edit] = ()
    shown: Collection[str] = ()  # the rules whose findings the agent sees, though their class is masked


class Restorer:
    def __init__(self, stand_ins: StandIns, terms: Callable[[], Terms]) -> None:
        self._stand_ins, self._terms = stand_ins, terms
        self.opened: dict[str, Hidden] = {}  # each distinct stand-in that was restored
        self._characters = self._growth = 0

    def restore(self, document: bytes, found: list[Finding], scan: Scan) -> tuple[bytes, list[Finding]]:
        """The JSON with its stand-ins restored, and what it then holds, the restored values included."""
        masks = {
            (each.start, each.end): each for each in found if each.rule in ("mask.stand_in", "mask.base64")
        }
        if not masks:
            return document, found
        terms, depths = self._terms(), Depths(document)
        blobs = {each.start for each in found if each.inner}
        output, done = bytearray(), 0
        restored: list[Finding] = []
        returning: list[Finding] = []  # those that the detectors must find again
        for (start, end), mask in masks.items():
            if start < done:
                continue
            if mask.inner or mask.rule == "mask.base64":
                text, inside = self._restore_base64(
                    document[start:end], scan, start in blobs or terms.takes_base64
                )
                output += document[done:start]
                span = {"start": len(output), "end": len(output) + len(text)}
                restored += [replace(each, **span, bare=False, inner=each) for each in inside]
            else:
                hidden, travels = self._open(mask.value, terms)
                if hidden.pseudonym and hidden.cls in terms.keeps:
                    continue
                start, end, text, depth = _spelled(hidden, document, start, end, depths, terms)
                output += document[done:start]
                rule = PSEUDONYM_RESTORED if travels else SEAL_RESTORED
                value, at = as_read(text), len(output)
                finding = Finding(hidden.cls, rule, at, at + len(text), value, sample=hidden.sample)
                restored.append(finding if depth is None else replace(finding, bare=True, depth=depth))
                if not travels and hidden.cls != "injection":
                    returning.append(restored[-1])
            self._growth += len(text) - (end - start)
            if self._growth > MAX_GROWTH_BYTES:
                raise _too_much(
                    f"may grow by at most {MAX_GROWTH_BYTES} bytes when its stand-ins are restored"
                )
            output += text
            done = end
        document = bytes(output + document[done:])
        found = scan(document)
        hiding = [
            each for each in _when_read(document, returning, found, scan) if each.rule not in terms.shown
        ]
        if lost := _not_found_again(returning, hiding):
            left = left_in_place(document, terms.edits, lost)
            if exposed := next((each for each in lost if each not in left), None):
                raise _refusal(
                    f"a hidden {exposed.cls} would no longer be recognised as one where you put it. Keep the "
                    "text around the stand-in as it was, such as its label or its table's header, and "
                    "include that in an edit"
                )
        kept = [each for each in _outside(found, restored) if not self._is_kept(each, terms)]
        return document, sorted([*restored, *kept], key=lambda each: each.start)

    def _is_kept(self, finding: Finding, terms: Terms) -> bool:
        hidden = self.opened.get(finding.value) if finding.rule == "mask.stand_in" else None
        return hidden is not None and hidden.pseudonym and hidden.cls in terms.keeps

    def _open(self, stand_in: str, terms: Terms) -> tuple[Hidden, bool]:
        """What it stands for, and whether it may go to this tool from anywhere. Raises if it may not go."""
        if (hidden := self.opened.get(stand_in)) is None:
            if len(self.opened) >= MAX_RESTORED:
                raise _too_much(f"may hold at most {MAX_RESTORED} different stand-ins")
            hidden = self.opened[stand_in] = self._stand_ins.open(stand_in)
            self._characters += len(hidden.text)
            if self._characters > MAX_RESTORED_CHARACTERS:
                raise _too_much(f"may hold stand-ins for at most {MAX_RESTORED_CHARACTERS} characters")
        if hidden.pseudonym and (hidden.cls in terms.receives or hidden.cls in terms.keeps):
            return hidden, True
        if terms.outbound:
            raise _refusal(
                f"a hidden {hidden.cls} may not go to this tool, which sends outside. Leave it out"
            )
        if not self._stand_ins.came_from_here(hidden):
            raise _refusal(
                f"a hidden {hidden.cls} can only go back to the file or record that it came from, named "
                "exactly as when it was read. Read that one by itself and use the stand-in that it gives, "
                "or leave the value out"
            )
        return hidden, False

    def _restore_base64(self, encoded: bytes, scan: Scan, decodes: bool) -> tuple[bytes, list[Finding]]:
        # Stored as it is by a tool that does not decode it, it could be read back with no detector looking.
        if not decodes or (text := blob_text(DecodedMessage(encoded).text)) is None:
            raise _refusal(
                "a stand-in was sent inside Base64, which this tool does not take. Send plain text"
            )
        document = json_string(text)
        document, found = self.restore(document, scan(document), scan)
        return base64.b64encode(json.loads(document).encode(errors="surrogateescape")), found


def _refusal(reason: str) -> Refusal:
    return Refusal("arguments.stand_in", reason, for_model=True, advice_on="")


def _too_much(limit: str) -> Refusal:
    return Refusal("limit.restored", f"a call {limit}. Edit part of the file", for_model=True, advice_on="")


def _spelled(
    hidden: Hidden, document: bytes, start: int, end: int, depths: Depths, terms: Terms
) -> tuple[int, int, bytes, int | None]:
    """The span to replace, the value as it is written there, and its depth if it is a number again."""
    if hidden.number and document[start - 1] == ord('"'):
        depth = depths.at(start) - 1
        key = _KEY_BEFORE.search(document[max(0, start - _NEARBY) : start - 1]) if not depth else None
        must_be_text = key and key[1].decode(errors="replace") in terms.text_arguments
        # In part of a JSON file, or in JSON that a log or a program quotes, the quotes lie further in.
        for level in range(depth, depth + _UNSEEN_LEVELS + 1):
            quote = escaped('"', level)
            if document.endswith(quote, 0, start) and document.startswith(quote, end) and not must_be_text:
                return start - len(quote), end + len(quote), hidden.text.encode(), level
    text = hidden.text
    if json_string(text)[1:-1] == (plain := text.encode(errors="surrogatepass")):
        return start, end, plain, None
    depth = depths.at(start)
    # Part of a JSON file may be no JSON, and part of another file may be. Either keeps the file's spelling.
    # An injection may hide the very quote that kept its file from being JSON.
    as_written = hidden.quoted or (hidden.cls == "injection" and hidden.depth == 1)
    if between_quotes(document, start) if depth < hidden.depth else as_written:
        return start, end, escaped(text, 1), None
    for _ in range(hidden.depth - depth):
        text = json.loads(f'"{text}"', strict=False)
    return start, end, escaped(text, 1 + max(0, depth - hidden.depth)), None


def _when_read(document: bytes, returning: list[Finding], found: list[Finding], scan: Scan) -> list[Finding]:
    """What the detectors will find when the values are read again.

    A file's text comes back by itself, so no other argument may serve as a label for what it holds.
    """
    starts, texts, inside = [each.start for each in returning], [], []
    for match in _TEXT_ARGUMENT.finditer(document) if returning else ():
        start, end = match.span(1)
        if bisect_left(starts, start) < bisect_left(starts, end):
            shift = start - len(_TEXT_BLOCK)
            texts.append(Finding("", "", start, end, ""))
            alone = scan(b'%b%b"}' % (_TEXT_BLOCK, match[1]))
            inside += [replace(each, start=each.start + shift, end=each.end + shift) for each in alone]
    return sorted([*_outside(found, texts), *inside], key=lambda each: each.start)


def _not_found_again(returning: Sequence[Finding], found: Sequence[Finding]) -> list[Finding]:
    lost: list[Finding] = []
    for cls, sample in {(each.cls, each.sample) for each in returning}:
        hiding = [each for each in found if each.cls == cls and each.sample <= sample and not each.inner]
        lost += _outside([each for each in returning if (each.cls, each.sample) == (cls, sample)], hiding)
    return sorted(lost, key=lambda each: each.start)


def _outside(findings: Sequence[Finding], covers: Sequence[Finding]) -> Iterator[Finding]:
    """The findings that the covers, joined where they touch, do not hold whole. Both are in order."""
    starts: list[int] = []
    ends: list[int] = []
    for cover, reach in zip(covers, accumulate((each.end for each in covers), max), strict=True):
        if ends and cover.start <= ends[-1]:
            ends[-1] = reach
        else:
            starts.append(cover.start)
            ends.append(reach)
    for finding in findings:
        nearest = bisect_right(starts, finding.start)
        if not nearest or finding.end > ends[nearest - 1]:
            yield finding
