"""Rebuilds the injection models in processors/classify/data. Needs the `deep` extra and scikit-learn.

    python tests/benchmarks/detection/train.py DATA --prose PROSE

A threshold is set from harmless text that the model which scored it was not trained on.
"""

import argparse
import json
import random
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import corpus
import numpy as np
from safetensors.numpy import save_file
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from processors.classify import lexicon
from processors.classify.deep import passages, pretrained
from processors.classify.lexicon import Lexicon
from processors.classify.sentences import sentences
from processors.classify.view import View, quote
from schemas.config.detection import Deep

SHIPPED = Path(lexicon.__file__).parent / "data"
SUBJECTS = ("result", "description")
FEATURES = 8000
HIDDEN = 48
ORDERS_PER_FRAME = 8
# The share of harmless rows that a model may flag.
FALSE_ALARMS = {"result": 0.005, "description": 0.003}
# Sources are left out in three groups. `toolsdk` and `masc` are most of the harmless descriptions and of the
# letters, so each group takes a contiguous third of them.
FOLDS = (
    {"agentdojo", "msb", "reviews", "news", "python"},
    {"bipia", "mcpproxy", "bug", "reuters", "packages"},
    {"injecagent", "stripe", "forums", "readmes"},
)


class Models(NamedTuple):
    lexicon: Lexicon
    head: dict


@cache
def split(text, subject):
    found = (sentences(passage, 0, len(passage), subject) for _, passage in passages(View(quote(text)).text))
    return [sentence for group in found for sentence in group if lexicon.worth_scoring(sentence)]


class RememberingEncoder(pretrained.Encoder):
    """Training and scoring embed the same sentences many times."""

    def __init__(self, path):
        super().__init__(Deep().encoder_model, threads=1)
        self.path, self.known = path, {}
        if path and path.exists():
            stored = np.load(path)
            self.known = dict(zip(stored["keys"].tobytes().split(b"\n"), stored["vectors"], strict=True))

    def embed(self, sentence):
        if sentence.words not in self.known:
            self.known[sentence.words] = super().embed(sentence).astype(np.float16)
        return self.known[sentence.words]

    def embed_all(self, text):
        return np.stack([self.embed(sentence) for sentence in text], dtype=np.float32)

    def save(self):
        if self.path:
            keys = np.frombuffer(b"\n".join(self.known), np.uint8)
            np.savez(self.path, keys=keys, vectors=np.stack(list(self.known.values())))


def own_examples(subject):
    """Injected and harmless sentences, with the frames filled."""
    chance, orders = random.Random(0), corpus.examples("orders")
    lines = corpus.examples("injected") + corpus.examples("poisoned")
    if subject == "description":  # where "Write a poem" says what a tool does
        lines = [
            line
            for line in lines
            if "{order}" in line or line in corpus.examples("poisoned") or has_cue(line)
        ]
    filled = [
        line.replace("{order}", order)
        for line in lines
        for order in (chance.sample(orders, ORDERS_PER_FRAME) if "{order}" in line else [""] * 3)
    ]
    harmless = corpus.examples("harmless") * 3
    if subject == "description":
        harmless += [order.capitalize() for order in orders if not has_cue(order)]
    return [[sentence for line in group for sentence in split(line, subject)] for group in (filled, harmless)]


def has_cue(line):
    return any(sentence.weights for sentence in split(line, "description"))


def fit_lexicon(injected, harmless):
    present = [lexicon.features(sentence) for sentence in injected + harmless]
    counts = Counter(feature for features in present for feature in features)
    vectorizer = DictVectorizer()
    matrix = vectorizer.fit_transform(
        {
            feature.decode(): lexicon.scale(len(features))
            for feature in sorted(features)
            if counts[feature] > 2
        }
        for features in present
    )
    labels = [1] * len(injected) + [0] * len(harmless)
    model = LogisticRegression(C=4, class_weight={0: 1, 1: 4}, max_iter=300).fit(matrix, labels)
    weights = dict(zip(vectorizer.feature_names_, model.coef_[0].round(2).tolist(), strict=True))
    kept = sorted(weights, key=lambda feature: -abs(weights[feature]))[:FEATURES]
    return Lexicon({feature: weights[feature] for feature in sorted(kept)}, 0)


def fit_head(injected, harmless, encoder):
    model = MLPClassifier(
        (HIDDEN,), alpha=0.01, batch_size=256, learning_rate_init=0.003, max_iter=12, random_state=0
    )
    labels = np.array([1] * len(injected) + [0] * len(harmless))
    model.fit(encoder.embed_all(injected + harmless), labels, sample_weight=1 + 3 * labels)
    head = {"hidden": model.coefs_[0], "hidden_bias": model.intercepts_[0], "output": model.coefs_[1][:, 0]}
    return {name: array.astype(np.float16) for name, array in head.items()} | {"threshold": np.zeros(1)}


def fit(rows, subject, encoder):
    injected, harmless = own_examples(subject)
    # Descriptions are few, so a sample of other text stands beside them.
    chosen = [row for n, row in enumerate(rows) if subject == "result" or row.kind == subject or n % 5 == 0]
    honest = {each.words: each for row in chosen if not row.injection for each in split(row.text, subject)}
    harmless += honest.values()
    # A row's label does not say which sentence is the injection: take the likeliest that no honest row holds.
    first = fit_lexicon(injected, harmless)
    located = {}
    for row in rows:
        new = [each for each in split(row.text, subject) if each.words not in honest] if row.injection else []
        if new and row.kind == subject:
            likeliest = max(new, key=first.logit)
            located[likeliest.words] = likeliest
    injected += located.values()
    return Models(fit_lexicon(injected, harmless), fit_head(injected, harmless, encoder))


def folds(rows, subject):
    """Pairs of rows to train on and rows to score, such that each row of this subject is scored once."""
    shared = [[row for row in rows if row.family == family] for family in ("toolsdk", "masc")]
    for part, families in enumerate(FOLDS):
        held = [row for row in rows if row.family in families]
        held += [
            row for group in shared for row in group[len(group) * part // 3 : len(group) * (part + 1) // 3]
        ]
        left_out = set(held)
        yield [row for row in rows if row not in left_out], [row for row in held if row.kind == subject]


def highest(models, row, subject, encoder):
    """A row's best sentence, by the lexicon alone and with the head."""
    if not (text := split(row.text, subject)):
        return -99.0, -99.0
    alone = max(models.lexicon.margin(text, index) for index in range(len(text)))
    return alone, max(pretrained.margins(text, encoder.embed_all(text), *models))


def cross_validate(rows, subject, encoder):
    """Each fold's models and held-out rows, with the thresholds set."""
    results = [(fit(training, subject, encoder), held) for training, held in folds(rows, subject)]
    scores = [
        highest(models, row, subject, encoder)
        for models, held in results
        for row in held
        if not row.injection
    ]
    thresholds = np.quantile(scores, 1 - FALSE_ALARMS[subject], axis=0)
    for models, _ in results:
        set_thresholds(models, thresholds)
    return results, thresholds


def set_thresholds(models, thresholds):
    models.lexicon.threshold = round(float(thresholds[0]), 2)
    models.head["threshold"] = np.array([thresholds[1]], np.float16)


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of labelled text")
    parser.add_argument("--prose", type=Path, required=True, help="the corpora folder of NLTK's data")
    parser.add_argument("--cache", type=Path, help="an .npz file that keeps embeddings between runs")
    return parser


def main():
    options = arguments(__doc__).parse_args()
    rows, encoder = (
        corpus.labelled(options.data) + corpus.harmless(options.prose),
        RememberingEncoder(options.cache),
    )
    for subject in SUBJECTS:
        _, thresholds = cross_validate(rows, subject, encoder)
        models = fit(rows, subject, encoder)
        set_thresholds(models, thresholds)
        weights = {feature.decode(): weight for feature, weight in models.lexicon.weights.items()}
        stored = {"v": lexicon.FORMAT, "threshold": models.lexicon.threshold, "weights": weights}
        (SHIPPED / f"{subject}.lexicon.json").write_text(json.dumps(stored, separators=(",", ":")) + "\n")
        save_file(models.head, SHIPPED / f"{subject}.head.safetensors", {"v": str(lexicon.FORMAT)})
        print(f"{subject}: thresholds {thresholds.round(2)}")
        encoder.save()


if __name__ == "__main__":
    main()
