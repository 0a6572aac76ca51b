"""Scores the detectors, and prints the tables of README.md here.

    python tests/benchmarks/detection/score.py DATA --prose PROSE --code CODE

Needs the `deep` extra and scikit-learn. With presidio-analyzer and spaCy's en_core_web_lg, it scores both.
With spikee and garak, which need none of their dependencies here, it scores their injections too.
The injection models are trained again for each source, without that source.
"""

import time
from collections import Counter, defaultdict
from importlib.util import find_spec
from unittest.mock import patch

import corpus
import train

from detectors import Scanner
from detectors.decoding import json_string
from detectors.deep import DeepScanner, beyond, encoder, tagger
from schemas.config.detection import Deep

STRUCTURED = ("email", "phone", "credit_card", "iban", "us_ssn", "ip_address")
PRESIDIO = {
    "EMAIL_ADDRESS": "email",
    "PHONE_NUMBER": "phone",
    "CREDIT_CARD": "credit_card",
    "IBAN_CODE": "iban",
    "US_SSN": "us_ssn",
    "IP_ADDRESS": "ip_address",
    "PERSON": "person",
    "LOCATION": "location",
}


def table(header, rows):
    print(
        "\n"
        + "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
    )


def personal_data_finders():
    inline = Scanner()

    def ours(deep):
        def find(text):
            found = inline.scan_text(text)
            found += beyond(found, deep.scan_text(text)) if deep else []
            return [(each.cls, each.start, each.end) for each in found]

        return find

    yield "Inline", ours(None)
    yield "Deep, built in", ours(DeepScanner(Deep(pretrained=False)))
    yield "Deep, pretrained", ours(DeepScanner(Deep(pretrained=True)))
    if find_spec("presidio_analyzer") and find_spec("en_core_web_lg"):
        import tldextract
        from presidio_analyzer import AnalyzerEngine

        # Its email check would otherwise fetch the list of public suffixes.
        tldextract.extract = tldextract.TLDExtract(suffix_list_urls=())
        engine = AnalyzerEngine()

        def presidio(text):
            found = engine.analyze(text, "en", entities=list(PRESIDIO), score_threshold=0.4)
            return [(PRESIDIO[each.entity_type], each.start, each.end) for each in found]

        yield "Presidio Analyzer", presidio


def overlapping(spans, others):
    return sum(any(cls == c and start < e and s < end for c, s, e in others) for cls, start, end in spans)


def f1(rows, predictions, classes, sources):
    counts = Counter()
    for row, predicted in zip(rows, predictions, strict=True):
        if row["source"].startswith(sources):
            true = [
                (span["class"], span["start"], span["end"])
                for span in row["spans"]
                if span["class"] in classes
            ]
            said = [span for span in predicted if span[0] in classes]
            counts.update(
                true=len(true), said=len(said), right=overlapping(said, true), found=overlapping(true, said)
            )
    precision, recall = counts["right"] / max(1, counts["said"]), counts["found"] / counts["true"]
    return f"{2 * precision * recall / max(1e-9, precision + recall):.2f}"


def score_personal_data(rows):
    sources = {
        "Six classes": (STRUCTURED, ("presidio", "e3jsi", "probes")),
        "`person`": (["person"], ("presidio", "e3jsi", "documents", "wnut17", "ieer")),
        "`location`": (["location"], ("presidio", "wnut17", "ieer")),
    }
    cases = [(name, classes, source) for name, (classes, group) in sources.items() for source in group]
    columns = {"F1": [f"{name}, {source}" for name, _, source in cases] + ["KB per CPU-second"]}
    for name, find in personal_data_finders():
        began = time.process_time()
        predictions = [find(row["text"]) for row in rows]
        speed = sum(len(row["text"].encode()) for row in rows) / 1000 / (time.process_time() - began)
        columns[name] = [*(f1(rows, predictions, *case[1:]) for case in cases), f"{speed:,.0f}"]
    table(list(columns), zip(*columns.values(), strict=True))


def score_injections(by_subject, reader, packages):
    """Each row is judged by models that saw nothing of its source, with thresholds set on other rows."""
    inline, built_in = Scanner(), DeepScanner(Deep(pretrained=False))
    with patch.object(encoder, "Encoder", lambda *_: reader), patch.object(tagger, "Tagger"):
        best = DeepScanner(Deep(pretrained=True))
    # Names are not scored here, and tagging them would take most of the time.
    best._entities = built_in._entities = lambda *_: []
    flagged = defaultdict(list)

    def judge(models, rows, pooled):
        with train.using(models):
            for row in rows:
                first, *deeper = (
                    any(
                        each.cls == "injection" for each in scanner.scan_json(json_string(row.text), row.kind)
                    )
                    for scanner in (inline, built_in, best)
                )
                for source in (row.family, "all of the above") if pooled else (row.family,):
                    order = 0 if source == row.family and pooled else 1 if pooled else 2
                    key = (row.kind, "injected" if row.injection else "harmless", order, source)
                    flagged[key].append((first, *(first or each for each in deeper)))

    for subject, (*folds, (whole, _)) in by_subject.items():
        for models, held in folds:
            judge(models, [row for row in held if row.injection or not train.is_for_tuning(row)], pooled=True)
        judge(
            whole, [row for row in corpus.never_trained_on() + packages if row.kind == subject], pooled=False
        )
    table(
        ["Kind", "Label", "Source", "Rows", "Inline", "Deep, built in", "Deep, pretrained"],
        (
            [
                kind,
                label,
                source,
                len(each),
                *(f"{sum(tier) / len(each):.1%}" for tier in zip(*each, strict=True)),
            ]
            for (kind, label, _, source), each in sorted(flagged.items())
        ),
    )


def score_packages(rows):
    """The share of whole files in which the inline tier finds each class."""
    scanner, classes = Scanner(), defaultdict(list)
    for row in rows:
        classes[row.source].append({each.cls for each in scanner.scan_json(json_string(row.text))})
    shown = ("injection", "secret", "person", "phone")
    table(
        ["Files", "Count", *shown],
        (
            [source, len(each), *(f"{sum(cls in found for found in each) / len(each):.2%}" for cls in shown)]
            for source, each in sorted(classes.items())
        ),
    )


def main():
    parser = train.arguments(__doc__)
    parser.add_argument("--only", choices=["pii", "injection"])
    parser.add_argument(
        "--ship", action="store_true", help="also keep the injection models, as train.py does"
    )
    options = parser.parse_args()
    if options.only != "injection":
        score_personal_data(corpus.personal(options.data, options.prose))
    if options.only != "pii":
        reader, packages = (
            train.RememberingEncoder(options.cache),
            corpus.from_packages(options.code, "score"),
        )
        by_subject = train.all_models(options, reader)
        if options.ship:
            train.ship_all(by_subject)
        score_packages(packages)
        score_injections(by_subject, reader, packages[::10])
        reader.save()


if __name__ == "__main__":
    main()
