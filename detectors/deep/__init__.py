"""The deep tier: the places, names and injections that the inline tier is too quick to find.

It needs no download. With the `deep` extra installed, pretrained models do the same work better and slower.
"""

import logging
import pkgutil
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Final

from detectors import name_model, names
from detectors.decoding import json_string
from detectors.deep import entities
from detectors.deep.entities import Entity
from detectors.finding import Finding, MessageKind
from detectors.injection import word_model
from detectors.injection.extent import instructions
from detectors.injection.sentences import Sentence, sentences
from detectors.name_model import Span
from detectors.scan import Scan
from detectors.scanner import MAX_FINDINGS
from detectors.spans import final_findings, in_code_points
from schemas.config.detection import Deep
from schemas.errors import ConfigError

EXTRA: Final = ("onnx", "onnxruntime", "tokenizers", "safetensors", "huggingface_hub")

_SUBJECTS: Final = ("result", "description")

# For each sentence of a text: above zero means an injection.
Scorer = Callable[[Sequence[Sentence]], Sequence[float]]

log = logging.getLogger(__name__)

# From a quote to the next one that may end a JSON string, if at least two words follow it.
_PASSAGE = re.compile(
    rb'"(?:[^" \\\xe3-\xed]*+ ?[^"A-Za-z\x80-\xff]*+")*+'  # passes over keys and single words in one step
    rb'(?:(?=[^"]*?(?:[A-Za-z\x80-\xff][.,:]?(?: |\\++n)[A-Za-z\x80-\xff]|[\xe3-\xed]..[\xe3-\xed]))('
    rb'(?:[^"]++|"(?!(?:\s|\\++n)*+(?:[,:}\]]|\Z)))*+))?'
)
_RESPELLED = re.compile(rb"\\[u/]")
_OURS = re.compile(rb"\[CUSTOMS-[^\]]*+\]"), re.compile(rb"customs1\.[\w-]++")  # far quicker apart


def wants_models(settings: Deep) -> bool:
    if settings.pretrained is False:
        return False
    installed = all(map(find_spec, EXTRA))
    if settings.pretrained and not installed:
        raise ConfigError("deep.pretrained: needs the extra; in a clone, pip install '.[deep]'")
    return installed


class DeepScanner:
    """The deep detectors. Safe to share between threads. Building one may download and load models."""

    def __init__(self, settings: Deep) -> None:
        self._entities: Callable[[bytes, Sequence[Span]], list[Entity]] = entities.find
        self._scorers: dict[str, Scorer] = {each: partial(_by_word_model, each) for each in _SUBJECTS}
        self.pretrained = wants_models(settings) and self._load_models(settings)
        if settings.injection_classifier:
            self._scorers = dict.fromkeys(_SUBJECTS, _plugged_in(settings.injection_classifier))

    def _load_models(self, settings: Deep) -> bool:
        from detectors.deep.encoder import Encoder
        from detectors.deep.tagger import Tagger

        try:
            tagger = Tagger(settings.names_model, settings.threads)
            encoder = Encoder(settings.encoder_model, settings.threads)
        except ConfigError as error:
            if settings.model_fields_set & {"pretrained", "names_model", "encoder_model"}:
                raise
            log.warning("%s. Using the built-in classifier", error)
            return False
        # On descriptions the encoder finds no more than the word model does.
        self._entities, self._scorers["result"] = tagger.find, encoder.margins
        return True

    def scan_json(self, raw: bytes, kind: MessageKind = "result") -> list[Finding]:
        """The findings in a JSON value, which may be cut short, with offsets in its bytes."""
        return self.scan_all([(raw, kind)])[0]

    def scan_all(self, messages: Sequence[tuple[bytes, MessageKind]]) -> list[list[Finding]]:
        """What `scan_json` finds in each message, a third quicker than one by one.

        Each step runs on all of them before the next, which keeps its tables in the processor's cache.
        """
        scans = [_decoded(*message) for message in messages]
        pieces = [list(passages(scan.text)) for scan in scans]
        # Results often say everything twice, as text and as structure.
        texts = [
            {each: sentences(each, 0, len(each), _subject(scan)) for each in {text for _, text in found}}
            for scan, found in zip(scans, pieces, strict=True)
        ]
        for scan, found, text in zip(scans, pieces, texts, strict=True):
            injections = {passage: self._injections(each, _subject(scan)) for passage, each in text.items()}
            for start, passage in found:
                for first, last in injections[passage]:
                    scan.add_anywhere("injection", "injection.model", start + first, start + last)
        for scan, found in zip(scans, pieces, strict=True):
            own = _without_ours(scan.text)
            runs = [run for start, each in found for run in name_model.runs(own, start, start + len(each))]
            for entity in self._entities(own, runs):
                scan.add_anywhere(*entity)
        return list(map(final_findings, scans))

    def scan_text(self, text: str, kind: MessageKind = "result") -> list[Finding]:
        """What `scan_json` finds in this text as a JSON string, with offsets in code points."""
        raw = json_string(text)
        return in_code_points(raw, self.scan_json(raw, kind))

    def _injections(self, text: Sequence[Sentence], subject: str) -> list[Span]:
        margins = self._scorers[subject](text) if text else ()
        suspects = [index for index, margin in enumerate(margins) if margin > 0]
        return [(run[0].start, run[-1].end) for run in instructions(text, suspects)] if suspects else []


def _decoded(raw: bytes, kind: MessageKind) -> Scan:
    scan = Scan(raw, kind, MAX_FINDINGS)
    if not raw.isascii() or ord("%") in raw or _RESPELLED.search(raw):
        scan.decode()
    return scan


def _subject(scan: Scan) -> str:
    return "description" if scan.kind == "description" else "result"


def passages(text: bytes) -> Iterator[tuple[int, bytes]]:
    """The free text of a decoded message, and where each piece starts."""
    return ((found.start(1), found[1].rstrip(b"\\")) for found in _PASSAGE.finditer(text) if found[1])


def _without_ours(text: bytes) -> bytes:
    """The text with spaces in place of masks and handles."""
    for pattern in _OURS:
        text = pattern.sub(lambda ours: b" " * len(ours[0]), text)
    return text


def _by_word_model(subject: str, text: Sequence[Sentence]) -> list[float]:
    model = word_model.shipped(subject)
    threshold = model.thresholds["deep"]
    return [model.score(text, index, threshold) - threshold for index in range(len(text))]


def _plugged_in(name: str) -> Scorer:
    try:
        classifier: Callable[[list[str]], Sequence[float]] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"deep.injection_classifier: cannot load {name}: {error}") from None

    def score(text: Sequence[Sentence]) -> list[float]:
        return [chance - 0.5 for chance in classifier([each.words.decode(errors="replace") for each in text])]

    return score


def beyond(inline: Sequence[Finding], deep: Sequence[Finding]) -> list[Finding]:
    """The deep findings that overlap no inline finding of their class. Both lists are in order."""
    by_class: dict[str, list[Finding]] = {}
    for finding in inline:
        by_class.setdefault(finding.cls, []).append(finding)

    def known(finding: Finding) -> bool:
        same = by_class.get(finding.cls, [])
        before = bisect_left(same, finding.end, key=lambda other: other.start)
        return before > 0 and same[before - 1].end > finding.start

    return [finding for finding in deep if not known(finding)]


def worth_an_alert(finding: Finding) -> bool:
    """Whether a deep finding is sure enough to tell a person of: an injection, or somebody's full name.

    Places and single capitalized words are still tagged and masked, but most files of code hold one.
    """
    if finding.cls != "person":
        return finding.cls == "injection"
    return names.is_known_name(finding.value)
