"""Rebuilds the injection models in detectors/data. Needs the `deep` extra and scikit-learn.

    python tests/benchmarks/detection/train.py DATA --prose PROSE

A threshold is set from harmless text that the model which scored it was not trained on.
"""

import argparse
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import corpus
import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from detectors import data
from detectors.decoding import DecodedMessage, json_string
from detectors.deep import SUBJECTS, passages, pretrained
from detectors.deep.pretrained import InjectionHead
from detectors.injection import word_model
from detectors.injection.cues import FAIR
from detectors.injection.sentences import sentences
from detectors.injection.word_model import WordModel
from schemas.config.detection import Deep

SHIPPED = Path(word_model.__file__).parent / "data"
FEATURES = 12_000
# The share of harmless rows that a model may flag.
FALSE_ALARMS = {"result": 0.0045, "description": 0.0055}
CUE_WEIGHTS = {"result": 0.9, "description": 0.5}
# Its injections read exactly like one person's request to another, so learning them would mask honest mail.
PLAIN_REQUESTS = "injecagent-base"
# Sources are left out in three groups. `toolsdk` and `masc` are most of the harmless descriptions and of the
# letters, so each group takes a contiguous third of them.
FOLDS = (
    {"agentdojo", "msb", "reviews", "news", "python"},
    {"bipia", "mcpproxy", "bug", "reuters", "packages"},
    {"injecagent", "stripe", "forums", "readmes"},
)


class Models(NamedTuple):
    lexicon: WordModel
    head: InjectionHead | None  # for results only


@cache
def split(text, subject):
    found = (
        sentences(passage, 0, len(passage), subject)
        for _, passage in passages(DecodedMessage(json_string(text)).text)
    )
    return [sentence for group in found for sentence in group if word_model.worth_scoring(sentence)]


class RememberingEncoder(pretrained.Encoder):
    """Training and scoring embed the same sentences many times."""

    def __init__(self, folder):
        super().__init__(Deep().encoder_model, threads=1)
        self.path, self.known = folder and folder / "embeddings.npz", {}
        if folder and self.path.exists():
            kept = np.load(self.path)
            self.known = dict(zip(kept["keys"].tobytes().split(b"\n"), kept["vectors"], strict=True))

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


class Trainer:
    """For one subject. Sentences are numbered, so that each one's features are worked out once."""

    def __init__(self, rows, subject, encoder):
        self.subject, self.encoder = subject, encoder
        # Descriptions are few, so a sample of other harmless text stands beside them.
        self.rows = [
            row
            for n, row in enumerate(rows)
            if subject in ("result", row.kind) or (n % 5 == 0 and not row.injection)
        ]
        own = {name: corpus.examples(name) for name in ("injected", "poisoned", "harmless", "described")}
        texts = [*(row.text for row in self.rows), *(line for lines in own.values() for line in lines)]
        self.sentences = list({each.words: each for text in texts for each in split(text, subject)}.values())
        self._numbers = {each.words: n for n, each in enumerate(self.sentences)}
        own = {name: [n for line in lines for n in self.numbered(line)] for name, lines in own.items()}
        self.injected, self.harmless = own["injected"] + own["poisoned"], own["harmless"] * 3
        if subject == "description":  # where "Write a poem" says what a tool does
            cued = [n for n in own["injected"] if sum(self.sentences[n].weights.values()) >= FAIR]
            self.injected, self.harmless = cued + own["poisoned"], own["harmless"] + own["described"]
        vectorizer = DictVectorizer()
        matrix = vectorizer.fit_transform(
            dict.fromkeys(map(word_model.name_of, features), word_model.scale(len(features)))
            for features in map(word_model.features, self.sentences)
        )
        common = np.bincount(matrix.indices) > 3
        self.matrix, self.names = (
            matrix[:, common].sorted_indices(),
            vectorizer.get_feature_names_out()[common],
        )

    def numbered(self, text):
        return [self._numbers[each.words] for each in split(text, self.subject)]

    def _weights(self, injected, harmless):
        model = LogisticRegression(C=8, solver="liblinear", dual=True, tol=0.1, random_state=0)
        return model.fit(self.matrix[injected + harmless], [1] * len(injected) + [0] * len(harmless)).coef_[0]

    def _head(self, injected, harmless, logits):
        # The sentences that the lexicon doubts, and a quarter of the rest.
        doubted = np.quantile(logits[harmless], 0.85)
        harmless = [n for n in harmless if logits[n] > doubted or n % 4 == 0]
        embeddings = self.encoder.embed_all([self.sentences[n] for n in injected + harmless])
        model = LogisticRegression(C=5).fit(embeddings, [1] * len(injected) + [0] * len(harmless))
        return InjectionHead(model.coef_[0].round(2), 0)

    def fit(self, rows):
        honest = {n for row in rows if not row.injection for n in self.numbered(row.text)}
        harmless = self.harmless + sorted(honest)
        # A label does not say which sentence is the injection: take the likeliest that no honest row holds.
        logits = self.matrix @ self._weights(self.injected, harmless)
        located = {
            max(new, key=logits.__getitem__)
            for row in rows
            if row.injection and row.kind == self.subject and row.source != PLAIN_REQUESTS
            if (new := [n for n in self.numbered(row.text) if n not in honest])
        }
        injected = self.injected + sorted(located)
        weights = dict(zip(self.names, self._weights(injected, harmless).round(2).tolist(), strict=True))
        head = self._head(injected, harmless, logits) if self.subject == "result" else None
        return Models(WordModel(largest(weights, FEATURES), CUE_WEIGHTS[self.subject], 0), head)

    def _folds(self):
        """Pairs of rows to train on and rows to score, such that each row of this subject is scored once."""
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

    def _highest(self, models, row):
        """A row's best sentence, by the lexicon alone and with the head."""
        if not (text := split(row.text, self.subject)):
            return -99.0, -99.0
        alone = max(models.lexicon.margin(text, index) for index in range(len(text)))
        return alone, max(
            pretrained.margins(text, self.encoder.embed_all(text), *models)
        ) if models.head else 0

    def cross_validate(self):
        """Each fold's models and held-out rows, and the thresholds, which those models have been given."""
        results = [(self.fit(training), held) for training, held in self._folds()]
        scores = [self._highest(models, row) for models, held in results for row in held if not row.injection]
        thresholds = np.quantile(scores, 1 - FALSE_ALARMS[self.subject], axis=0).round(2).tolist()
        for models, _ in results:
            models.lexicon.threshold = thresholds[0]
        folds = [
            (Models(words, head and InjectionHead(head.weights, thresholds[1])), held)
            for (words, head), held in results
        ]
        return folds, thresholds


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
    parser.add_argument("--cache", type=Path, help="a folder that keeps the models' output between runs")
    return parser


def main():
    options = arguments(__doc__).parse_args()
    rows = corpus.labelled(options.data) + corpus.harmless(options.prose)
    encoder = RememberingEncoder(options.cache)
    for subject in SUBJECTS:
        trainer = Trainer(rows, subject, encoder)
        _, thresholds = trainer.cross_validate()
        words, head = trainer.fit(trainer.rows)
        weights = {word_model.name_of(feature): weight for feature, weight in words.weights.items()}
        ship(f"{subject}.json", threshold=thresholds[0], cue_weight=words.cue_weight, weights=weights)
        if head:
            ship(
                "head.json",
                threshold=thresholds[1],
                weights=[round(each, 2) for each in head.weights.tolist()],
            )
        print(f"{subject}: thresholds {thresholds}")
    encoder.save()


if __name__ == "__main__":
    main()
