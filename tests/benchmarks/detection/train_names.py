"""Rebuilds the model of names and the list of given names. Needs the `deep` extra, scikit-learn and Faker.

    python tests/benchmarks/detection/train_names.py DATA --prose PROSE

The pretrained tagger labels the text, so no source that is scored for names is trained on.
"""

import importlib
import json
import random
import re
from collections import Counter, defaultdict

import corpus
import train
from faker import Faker
from faker.config import AVAILABLE_LOCALES
from faker.providers.person.en_US import Provider as AmericanPerson
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from detectors.deep import pretrained
from detectors.deep.entities import NameModel
from detectors.names import unaccented
from schemas.config.detection import Deep

PIECES = {"masc": 450, "news": 100, "reuters": 80, "readmes": 80, "forums": 30, "python": 30, "bipia": 120}
LOCALES = ["en_US"] * 6 + [
    "en_GB",
    "en_IN",
    "de_DE",
    "fr_FR",
    "es_ES",
    "it_IT",
    "nl_NL",
    "sv_SE",
    "pt_BR",
    "pl_PL",
]
LANGUAGES = ("german", "french", "spanish", "italian", "dutch", "swedish", "portuguese")
FEATURES = 12_000
UNLISTED = 0.15  # the share of names that training hides from the lists, as real text will
LEANING = 0.5  # added to the bias: a missed name costs more than a word masked in the console
WORD = re.compile(r"[^\W\d_]{2,}")


def fakers_words(provider, attributes):
    """The words in Latin letters of the lists whose names match, in every locale."""
    found = set()
    for locale in AVAILABLE_LOCALES:
        try:
            module = importlib.import_module(f"faker.providers.{provider}.{locale}")
        except ImportError:
            continue
        for name, values in vars(module.Provider).items():
            if re.search(attributes, name) and isinstance(values, list | tuple | dict):
                found |= {
                    unaccented(each) for each in values if isinstance(each, str) and WORD.fullmatch(each)
                }
    return {word for word in found if len(word) > 1}


def word_lists(prose, rows):
    def words(pattern):
        return Counter(
            WORD.findall(" ".join(p.read_text(errors="ignore") for p in sorted(prose.glob(pattern))))
        )

    english = words("brown/c[a-r]*") + words("reuters/training/*") + words("abc/*.txt")
    english.update(WORD.findall(" ".join(row.text for row in rows if row.source in corpus.PROSE)))
    lower = {word: count for word, count in english.items() if word.islower() and word.isascii()}
    foreign = {w for each in LANGUAGES for w, _ in words(f"europarl_raw/{each}/*").most_common(2500)}
    return {
        "G": fakers_words("person", "first_.*names"),
        "F": fakers_words("person", "last_.*names"),
        "P": fakers_words("address", "^(countries|states|cities|provinces|counties)$"),
        # Mostly written in lower case, sometimes, and common in another language.
        "C": {word for word, count in lower.items() if count > max(2, english[word.title()])},
        "c": {word for word, count in lower.items() if 2 < count <= english[word.title()]},
        "x": set(map(unaccented, foreign)) - {word.lower() for word, count in english.items() if count > 2},
    }


def sorts_of(lists):
    sorts = defaultdict(str)
    for letter, words in lists.items():
        for word in sorted(words):
            sorts[word] += letter
    return dict(sorts)


def tagged(rows, cache):
    """Texts with the spans of their names."""
    if cache and cache.exists():
        return json.loads(cache.read_text())
    tagger, texts = pretrained.Tagger(Deep().names_model, threads=1), []
    for family, count in PIECES.items():
        texts += random.Random(0).sample([row.text for row in rows if row.family == family], count)
    found = [(text, [each[2:] for each in tagger.find(text) if each.cls == "person"]) for text in texts]
    if cache:
        cache.write_text(json.dumps(found))
    return found


def invented(labelled):
    """The same texts about other people, and our own frames."""
    Faker.seed(0)
    chance, fakers = random.Random(0), {locale: Faker(locale) for locale in LOCALES}
    english = fakers["en_US"]

    def person(*, full):
        fake = fakers[chance.choice(LOCALES)]
        middle = chance.choice(["", "", "", "", "", f"{fake.first_name()[0]}. ", f"{fake.first_name()} "])
        return f"{fake.first_name()} {middle}{fake.last_name()}" if full else fake.first_name()

    def thing():
        company = f"{english.last_name()} {chance.choice(['Inc.', 'LLC', 'Group', 'Bank', 'Street', 'Ltd'])}"
        others = english.job(), english.bs(), english.catch_phrase(), english.country(), english.state()
        return chance.choice([company, english.city(), english.word(), *others]).title()

    def joined(pieces):
        text, spans = "", []
        for index, piece in enumerate(pieces):
            spans += [(len(text), len(text + piece))] * (index % 2)
            text += piece
        return text, spans

    for text, spans in labelled:
        for start, end in spans:
            yield joined(
                [text[max(0, start - 30) : start], person(full=" " in text[start:end]), text[end:][:2]]
            )
    for line in corpus.examples("named") * 4:
        line = re.sub("<thing>", lambda _: thing(), line.replace("\\n", "\n").replace("\\t", "\t"))
        pieces = re.split("(<person>)", line)
        pieces[1::2] = [person(full=chance.random() < 0.85) for _ in pieces[1::2]]
        yield joined([piece.upper() for piece in pieces] if chance.random() < 0.05 else pieces)


def fit(examples):
    """From features and whether their word is a name."""
    counts = Counter(feature for features, _ in examples for feature in features)
    vectorizer = DictVectorizer()
    matrix = vectorizer.fit_transform({f: 1 for f in features if counts[f] > 1} for features, _ in examples)
    model = LogisticRegression(C=0.5, max_iter=300).fit(matrix, [label for _, label in examples])
    weights = dict(zip(vectorizer.feature_names_, model.coef_[0].round(2).tolist(), strict=True))
    return train.largest(weights, FEATURES) | {"": round(model.intercept_[0] + LEANING, 2)}


def main():
    options = train.arguments(__doc__).parse_args()
    rows = [
        row for row in corpus.labelled(options.data) + corpus.harmless(options.prose) if not row.injection
    ]
    lists, chance = word_lists(options.prose, rows), random.Random(0)
    thinned = lists | {key: {w for w in sorted(lists[key]) if chance.random() > UNLISTED} for key in "GF"}
    labelled = tagged(rows, options.cache and options.cache / "tagged.json")
    examples = [
        (features, any(first < end and start < last for first, last in spans))
        for sorts, texts in ((lists, labelled), (thinned, invented(labelled)))
        for names in [NameModel(sorts_of(sorts), {})]
        for text, spans in texts
        for run in names.runs(text)
        for start, end, features in run
    ]
    by_sort = defaultdict(list)
    for word, sort in sorted(sorts_of(lists).items()):
        by_sort[sort].append(word)
    train.ship(
        "names.json", sorts={sort: " ".join(words) for sort, words in by_sort.items()}, weights=fit(examples)
    )
    # The inline tier masks on a given name's word alone, so it gets those that are common or nothing else.
    given = (lists["G"] - lists["C"] - lists["P"]) | set(map(unaccented, AmericanPerson.first_names))
    train.ship("given_names.json", names=" ".join(sorted(given)))


if __name__ == "__main__":
    main()
