"""Stand-ins: a masked value, sealed to its person, that carries the value, its class and where it came from.

    [CUSTOMS-SEALED:<class>:<sealed>]      can only go back where it came from
    [CUSTOMS-PSEUDONYM:<class>:<sealed>]   may also go to a tool that is allowed its class

What is sealed, in version 2: a byte of flags, a count of places, each place's digest, and the text.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct

from gateway.inspection.sealing import DIGEST_BYTES, Seals
from gateway.refusal import Refusal

EXPLANATION: Final = (
    "Text of the form [CUSTOMS-...] stands for a value that is hidden from you. Copy it exactly, brackets "
    "included, when you edit or write back the file or record that it came from, and the real value is "
    "put in its place. A PSEUDONYM may also be given to tools that are allowed that kind of value."
)

_CONTEXT = "stand-in 2"
_PARTS = re.compile(r"\[CUSTOMS-(SEALED|PSEUDONYM):(\w+):([\w-]+)\]", re.ASCII)
_NUMBER, _SAMPLE, _COMPRESSED, _QUOTED, _DEPTH_SHIFT = 1, 2, 4, 8, 4
_WORTH_COMPRESSING = 200
_RAW_DEFLATE = -zlib.MAX_WBITS
_LINE_START = re.compile(rb'\\n|(?<!\\)"')
_QUOTE = re.compile(rb'(?<!\\)\\"')
_LINE_BYTES = 400


class Hidden(Struct, frozen=True):
    """What a stand-in stands for."""

    cls: str
    text: str  # as the outermost JSON string held it, so with the escapes of any JSON inside that
    depth: int = 1  # how many strings enclosed it; known only if the text has such escapes
    number: bool = False  # it was a JSON number
    sample: bool = False
    pseudonym: bool = False
    quoted: bool = False  # it needs escapes in JSON, and stood between quotes in a text that was not JSON
    places: tuple[bytes, ...] = ()  # digests


def between_quotes(raw: bytes, offset: int) -> bool:
    """Whether a quote is open at this offset, on its line of the text that a JSON string holds."""
    *earlier, line = _LINE_START.split(raw[max(0, offset - _LINE_BYTES) : offset])
    return len(_QUOTE.findall(line)) % 2 == 1 if earlier else line.endswith(b'\\"')


class StandIns:
    """Makes and opens one person's stand-ins, in a call that names the given places."""

    def __init__(self, seals: Seals, places: Callable[[], Sequence[bytes]] = tuple) -> None:
        self._seals, self._places = seals, places
        self._known_digests: list[list[bytes]] | None = None

    def _digests(self) -> list[list[bytes]]:
        """For each place, its digest under each key of the ring."""
        if self._known_digests is None:
            self._known_digests = list(map(self._seals.digests, self._places()))
        return self._known_digests

    def maker(self, like: Hidden) -> Callable[[bytes], bytes]:
        """A function from a text, in UTF-8, to the stand-in of a value that is otherwise `like` this one."""
        kind = "PSEUDONYM" if like.pseudonym else "SEALED"
        flags = like.number * _NUMBER | like.sample * _SAMPLE | like.quoted * _QUOTED
        flags |= like.depth << _DEPTH_SHIFT
        origin = bytes([len(places := self._digests())]) + b"".join([digests[0] for digests in places])
        form, head = f"[CUSTOMS-{kind}:{like.cls}:%b]".encode(), bytes([flags]) + origin
        seal = self._seals.sealing(f"{_CONTEXT} {kind} {like.cls}")

        def make_compressed(text: bytes) -> bytes:
            if len(text) <= _WORTH_COMPRESSING:
                return form % seal(head + text)
            return form % seal(
                bytes([flags | _COMPRESSED]) + origin + zlib.compress(text, wbits=_RAW_DEFLATE)
            )

        # Only an injection, since the compressed length of a secret would say something about it.
        return make_compressed if like.cls == "injection" else lambda text: form % seal(head + text)

    def open(self, stand_in: str) -> Hidden:
        if not (parts := _PARTS.fullmatch(stand_in)):
            reason = (
                "a stand-in in the arguments is cut short. Copy it whole, from [CUSTOMS- to the closing ]"
            )
            raise Refusal("arguments.stand_in", reason, for_model=True, advice_on="")
        kind, cls, sealed = parts.groups()
        pseudonym = kind == "PSEUDONYM"
        if (opened := self._seals.open(sealed, f"{_CONTEXT} {kind} {cls}")) is None:
            # Version 1 had only pseudonyms, which held nothing but the text.
            if pseudonym and (opened := self._seals.open(sealed, "pseudonym", cls)) is not None:
                return Hidden(cls, opened.decode(), pseudonym=True)
            reason = (
                "a stand-in in the arguments has been altered or cut short, or belongs to another person. "
                "Copy it exactly as you were given it, or read the value again"
            )
            raise Refusal("handle.foreign", reason, for_model=True, advice_on="")
        flags, end = opened[0], 2 + opened[1] * DIGEST_BYTES
        text = zlib.decompress(opened[end:], _RAW_DEFLATE) if flags & _COMPRESSED else opened[end:]
        return Hidden(
            cls,
            text.decode(errors="surrogatepass"),
            flags >> _DEPTH_SHIFT,
            bool(flags & _NUMBER),
            bool(flags & _SAMPLE),
            pseudonym,
            bool(flags & _QUOTED),
            tuple(opened[start : start + DIGEST_BYTES] for start in range(2, end, DIGEST_BYTES)),
        )

    def came_from_here(self, hidden: Hidden) -> bool:
        """Whether this call names a place, and the value came from every place that it names."""
        places = self._digests()
        return bool(places) and all(not set(digests).isdisjoint(hidden.places) for digests in places)
