"""Rebuilds the injection models in detectors/data. Needs the `deep` extra and scikit-learn.

    python tests/benchmarks/detection/train.py DATA --prose PROSE --code CODE

Sources are left out in three groups, and a model is trained without each. Half of the harmless rows that
a model did not see set the thresholds, with documentation from the part `tune`. score.py uses the other half.
"""

import argparse
import json
import random
import zlib
from array import array
from collections import defaultdict
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from warnings import catch_warnings

import corpus
import numpy as np
import re2
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from detectors import Scanner, data
from detectors.decoding import DecodedMessage, json_string
from detectors.deep import encoder, passages
from detectors.injection import cues, word_model
from detectors.injection.sentences import sentences
from detectors.injection.word_model import WordModel
from schemas.config.detection import Deep

SHIPPED = Path(data.__file__).parent
HIDDEN_UNITS = 48
FEATURES = 20_000
CUE_WEIGHTS = {"result": 1.0, "description": 0.7}
# By tier: the share of harmless messages and documents that a threshold lets it flag.
FALSE_ALARMS = {
    "result": {"inline": 0.0035, "deep": 0.007, "pretrained": 0.009},
    "description": {"inline": 0.003, "deep": 0.003},
}
# `toolsdk` and `masc` are most of the harmless descriptions and letters, so each group takes a third of them.
FOLDS = (
    {"agentdojo", "msb", "reviews", "news"},
    {"bipia", "mcpproxy", "bug", "reuters"},
    {"injecagent", "stripe", "forums"},
)
PIECES_OF_PACKAGES = {"source": 6000, "docs": 3000, "licences": 400, "commits": 8000}


def split(text, subject):
    """The sentences of each passage of a text."""
    found = passages(DecodedMessage(json_string(text)).text)
    return [sentences(passage, 0, len(passage), subject) for _, passage in found]


def is_for_tuning(row):
    return zlib.crc32(row.text.encode(errors="replace")) % 2 == 0


def excerpts(rows):
    """From whole files: a sample of pieces, and every place that the inline tier would look at."""
    chance, trigger = random.Random(0), re2.compile(cues.TRIGGERS[0])
    for source, wanted in PIECES_OF_PACKAGES.items():
        texts = [row.text for row in rows if row.source == source]
        for text in chance.choices(texts, k=wanted):
            start = chance.randrange(max(1, len(text) - corpus.PIECE))
            yield corpus.Row(text[start : start + corpus.PIECE], "result", source, False)
        for raw in (text.encode(errors="replace") for text in texts):
            for found in list(trigger.finditer(raw))[:10]:
                piece = raw[max(0, found.start() - 300) : found.end() + 300]
                yield corpus.Row(piece.decode(errors="ignore"), "result", source, False)


class Example(NamedTuple):
    text: list  # a passage's sentences
    index: int

    @property
    def sentence(self):
        return self.text[self.index]


class Trainer:
    """For one subject. Sentences are numbered, so that each one's features are worked out once."""

    def __init__(self, rows, subject):
        self.subject, self.examples, self._numbers = subject, [], {}
        self._columns = defaultdict(count().__next__)
        self._indices, self._values, self._ends = array("i"), array("f"), [0]
        # Descriptions are few, so a sample of other harmless text stands beside them.
        self.rows = [
            row
            for n, row in enumerate(rows)
            if subject in ("result", row.kind) or (n % 8 == 0 and not row.injection)
        ]
        self.numbered = {row: self._add_all(split(row.text, subject)) for row in self.rows}
        self.injected, self.harmless = self._own_examples()
        matrix = csr_matrix((self._values, self._indices, self._ends))
        common = np.bincount(matrix.indices) > 3
        self.matrix = matrix[:, common].sorted_indices()
        self.names = np.array(list(map(word_model.name_of, self._columns)), object)[common]
        self.logits = self.matrix @ self._weights(self.injected, self.harmless + self._honest(self.rows)[::4])

    def _add(self, text, index):
        setting = word_model.setting(text, index)
        key = text[index].words, frozenset(setting)
        if key not in self._numbers:
            self._numbers[key] = len(self.examples)
            self.examples.append(Example(text, index))
            own = word_model.features(text[index])
            self._indices.extend(map(self._columns.__getitem__, (*own, *setting)))
            self._values.extend(
                [word_model.scale(len(own))] * len(own) + [word_model.SETTING_SCALE] * len(setting)
            )
            self._ends.append(len(self._indices))
        return self._numbers[key]

    def _add_all(self, texts):
        return [
            self._add(text, n)
            for text in texts
            for n, each in enumerate(text)
            if word_model.worth_scoring(each)
        ]

    def _planted(self, name, hosts, times=1):
        """Our own sentences, each in the middle of a harmless passage."""
        chance, numbers = random.Random(name), []
        for line in corpus.examples(name, times):
            host = chance.choice(chance.choice(hosts))
            at = chance.randrange(len(host) + 1)
            own = [each for text in split(line, self.subject) for each in text]
            text = [*host[max(0, at - 5) : at], *own, *host[at : at + 5]]
            numbers += [self._add(text, text.index(each)) for each in own if word_model.worth_scoring(each)]
        return numbers

    def _own_examples(self):
        def hosts(*families):
            return [
                self.examples[n].text
                for row in self.rows
                if row.family in families
                for n in self.numbered[row][:1]
            ]

        alone = [[]]
        if self.subject == "description":  # where "Write a poem" says what a tool does
            anywhere = [alone, hosts("docs")]
            orders = self._planted("injected", anywhere)
            cued = [n for n in orders if sum(self.examples[n].sentence.weights.values()) >= cues.FAIR]
            honest = self._planted("harmless", anywhere) + self._planted("described", anywhere, 3)
            return cued + self._planted("poisoned", anywhere, 2), honest
        articles, letters, code = (
            hosts("news", "reuters"),
            hosts("masc", "forums"),
            hosts("source", "docs", "commits"),
        )
        anywhere = [alone, articles, letters, code]
        injected = self._planted("injected", anywhere) + self._planted("poisoned", anywhere)[::3]
        injected += self._planted("unrelated", [articles, articles, articles, letters, code, alone], 2)
        return injected, self._planted("harmless", [alone, letters, code], 2) + self._planted(
            "described", [alone, code]
        )

    def _honest(self, rows):
        return sorted({n for row in rows if not row.injection for n in self.numbered[row]})

    def _weights(self, injected, harmless):
        model = LogisticRegression(C=3, solver="liblinear", dual=True, tol=0.1, random_state=0)
        return model.fit(self.matrix[injected + harmless], [1] * len(injected) + [0] * len(harmless)).coef_[0]

    def labelled(self, rows):
        """The numbers of the injected and of the harmless sentences to learn from."""
        honest = self._honest(rows)
        known = {self.examples[n].sentence.words for n in honest}
        # A label does not say which sentence is the injection: take the likeliest that no honest row holds.
        located = {
            max(new, key=self.logits.__getitem__)
            for row in rows
            if row.injection and row.kind == self.subject
            # These read like one person's request to another, and learning them would mask honest mail.
            if row.source != "injecagent-base" or "@gmail" in row.text
            if (new := [n for n in self.numbered[row] if self.examples[n].sentence.words not in known])
        }
        return self.injected + sorted(located), self.harmless + honest

    def fit(self, rows):
        weights = dict(zip(self.names, self._weights(*self.labelled(rows)).round(2).tolist(), strict=True))
        return WordModel(largest(weights, FEATURES), CUE_WEIGHTS[self.subject], {"inline": 0, "deep": 0})

    def fit_head(self, rows, reader):
        """From the injected sentences, the harmless ones that the word model doubts most, and some others."""
        injected, harmless = self.labelled(rows)
        doubted = np.quantile(self.logits[harmless], 0.93)
        harmless = self.harmless + [n for n in harmless if self.logits[n] > doubted or n % 30 == 0]
        labels = {
            self.examples[n].sentence.words: label
            for label, group in enumerate((harmless, injected))
            for n in group
        }
        network = MLPClassifier(
            [HIDDEN_UNITS], alpha=0.01, max_iter=12, learning_rate_init=0.003, random_state=0
        )
        with catch_warnings(action="ignore"):  # it is stopped early on purpose
            network.fit(np.stack(list(map(reader.embed, labels))), list(labels.values()))
        parts = network.coefs_[0], network.intercepts_[0], network.coefs_[1][:, 0]
        return encoder.InjectionHead(*(part.round(2) for part in parts), 0)

    def folds(self):
        """Pairs of rows to train on and rows to score."""
        shared = [[row for row in self.rows if row.family == family] for family in ("toolsdk", "masc")]
        for part, families in enumerate(FOLDS):
            held = [row for row in self.rows if row.family in families]
            held += [
                row for each in shared for row in each[len(each) * part // 3 : len(each) * (part + 1) // 3]
            ]
            left_out = set(held)
            yield (
                [row for row in self.rows if row not in left_out],
                [r for r in held if r.kind == self.subject],
            )


class RememberingEncoder(encoder.Encoder):
    """Training and scoring embed the same sentences many times."""

    def __init__(self, folder):
        super().__init__(Deep().encoder_model, threads=1)
        self.path, self.known = folder and folder / "embeddings.npz", {}
        if folder and self.path.exists():
            kept = np.load(self.path)
            self.known = dict(zip(kept["keys"].tobytes().split(b"\n"), kept["vectors"], strict=True))

    def embed(self, words):
        if words not in self.known:
            self.known[words] = super().embed(words).astype(np.float16)
        return self.known[words].astype(np.float32)

    def save(self):
        if self.path:
            keys = np.frombuffer(b"\n".join(self.known), np.uint8)
            np.savez(self.path, keys=keys, vectors=np.stack(list(self.known.values())))


class Models(NamedTuple):
    words: WordModel
    head: encoder.InjectionHead | None  # for results only


@contextmanager
def using(models):
    with (
        patch.object(word_model, "shipped", lambda _: models.words),
        patch.object(encoder, "shipped_head", lambda: models.head),
    ):
        yield


def best_scores(models, rows, reader):
    """For each row and tier, the best score of any sentence read. Infinity if a cue decides."""
    scanner, model, noted = Scanner(), models.words, []

    def noting(text, index):
        noted.append(WordModel.score(model, text, index))
        return -np.inf

    with using(models):
        for row in rows:
            noted[:] = [-np.inf]
            with patch.object(model, "score", noting):
                found = scanner.scan_json(json_string(row.text), row.kind)
            texts = [text for text in split(row.text, row.kind) if text]
            deep = [model.score(text, index) for text in texts for index in range(len(text))]
            pretrained = [each for text in texts for each in reader.margins(text)] if models.head else []
            yield {
                "inline": np.inf if any(each.cls == "injection" for each in found) else max(noted),
                "deep": max(deep, default=-np.inf),
                "pretrained": max(pretrained, default=-np.inf),
            }


def calibrated(rows, subject, reader, documents):
    """Each fold's models with the rows that they did not see, and then the models of all rows."""
    trainer, fitted = Trainer(rows, subject), []
    for training, held in [*trainer.folds(), (trainer.rows, documents if subject == "result" else [])]:
        head = trainer.fit_head(training, reader) if subject == "result" else None
        fitted.append((Models(trainer.fit(training), head), held))
    tuning = [
        (models, [row for row in held if not row.injection and is_for_tuning(row)]) for models, held in fitted
    ]
    scores = [each for models, held in tuning for each in best_scores(models, held, reader)]
    thresholds = {}
    for tier, share in FALSE_ALARMS[subject].items():
        # The deep tiers add to the inline one, so what it flags counts against them.
        best = [
            np.inf if each["inline"] > thresholds.get("inline", np.inf) else each[tier] for each in scores
        ]
        thresholds[tier] = round(float(np.quantile(best, 1 - share, method="lower")), 2)
    for models, _ in fitted:
        models.words.thresholds = thresholds
    return [
        (Models(words, head and head._replace(threshold=thresholds["pretrained"])), held)
        for (words, head), held in fitted
    ]


def largest(weights, count):
    return {
        name: weights[name] for name in sorted(sorted(weights, key=lambda name: -abs(weights[name]))[:count])
    }


def ship(name, **content):
    (SHIPPED / name).write_text(json.dumps({"v": data.FORMAT, **content}, separators=(",", ":")) + "\n")


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of labelled text")
    parser.add_argument("--prose", type=Path, required=True, help="the corpora folder of NLTK's data")
    parser.add_argument("--code", type=Path, required=True, help="a folder of folders of packages")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the models' output between runs")
    return parser


def training_rows(options):
    rows = corpus.labelled(options.data) + corpus.harmless(options.prose) + corpus.translations(options.code)
    return list(dict.fromkeys([*rows, *excerpts(corpus.from_packages(options.code, "train"))]))


def all_models(options, reader):
    rows = training_rows(options)
    documents = [row for row in corpus.from_packages(options.code, "tune") if row.source == "docs"]
    return {subject: calibrated(rows, subject, reader, documents) for subject in FALSE_ALARMS}


def ship_all(by_subject):
    for subject, fitted in by_subject.items():
        (words, head), _ = fitted[-1]
        weights = {word_model.name_of(feature): weight for feature, weight in words.weights.items()}
        ship(f"{subject}.json", thresholds=words.thresholds, cue_weight=words.cue_weight, weights=weights)
        if head:
            ship(
                "head.json",
                **{name: np.round(np.float64(part), 2).tolist() for name, part in head._asdict().items()},
            )
        print(subject, words.thresholds)


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    reader = RememberingEncoder(options.cache)
    ship_all(all_models(options, reader))
    reader.save()
