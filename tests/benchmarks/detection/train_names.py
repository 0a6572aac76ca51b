"""Rebuilds the model of names and its word lists. Needs the `deep` extra, scikit-learn and Faker.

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
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from detectors.decoding import json_string
from detectors.name_model import RUN, NameModel, tokens_beside
from detectors.names import listed_form
from schemas.config.detection import Deep

PIECES = {"masc": 450, "news": 100, "reuters": 80, "forums": 30, "bipia": 120, "injecagent": 150}
PIECES |= {"docs": 200, "source": 100, "licences": 40, "commits": 60}
LOCALES = [
    "en_US"
] * 8 + "en_GB en_IN en_IE en_NZ de_DE fr_FR es_ES it_IT nl_NL sv_SE pt_BR pl_PL tr_TR ru_RU".split()  # noqa: SIM905
LANGUAGES = ("german", "french", "spanish", "italian", "dutch", "swedish", "portuguese")
FIRMS = "Corp Holdings Partners Insurance Capital Hospital University Logistics Solutions Trust Fund"
EDITED = ("books", "speeches", "bug-reports", "docs")  # sources that write names with a capital
FEATURES = 12_000
UNLISTED = 0.15  # the share of names that training hides from the lists, as real text will
WORD = re.compile(r"[^\W\d_]{2,}")
ALPHABETS = "[a-zß-ѿ]{2,}"
WITH_EAST_ASIAN = ALPHABETS + "|[\u2e80-\ud7af]+"


def fakers_words(provider, attributes, scripts=ALPHABETS):
    """The words of the lists whose names match, in every locale."""
    found = set()
    for locale in AVAILABLE_LOCALES:
        try:
            module = importlib.import_module(f"faker.providers.{provider}.{locale}")
        except ImportError:
            continue
        for name, values in vars(module.Provider).items():
            if re.search(attributes, name) and isinstance(values, list | tuple | dict):
                found |= {listed_form(each) for each in values if isinstance(each, str) and each.isalpha()}
    return {word for word in found if re.fullmatch(scripts, word)}


def word_lists(prose, rows):
    def words(pattern):
        return Counter(
            WORD.findall(" ".join(p.read_text(errors="ignore") for p in sorted(prose.glob(pattern))))
        )

    english = words("brown/c[a-r]*") + words("reuters/training/*") + words("abc/*.txt")
    english.update(WORD.findall(" ".join(row.text for row in rows if row.source in EDITED)))
    lower = {word: count for word, count in english.items() if word.islower() and word.isascii()}
    foreign = {w for each in LANGUAGES for w, _ in words(f"europarl_raw/{each}/*").most_common(4000)}
    return {
        "G": fakers_words("person", "first_.*names") | set(map(listed_form, words("names/*male.txt"))),
        "F": fakers_words("person", "last_.*names", WITH_EAST_ASIAN),
        "P": fakers_words("address", "^(countries|states|cities|provinces|counties)$"),
        # Mostly written in lower case, sometimes, and common in another language.
        "C": {word for word, count in lower.items() if count > max(2, english[word.title()])},
        "c": {word for word, count in lower.items() if 2 < count <= english[word.title()]},
        "x": set(map(listed_form, foreign)) - {word.lower() for word, count in english.items() if count > 2},
    }


def sorts_of(lists):
    sorts = defaultdict(str)
    for letter, words in lists.items():
        for word in sorted(words):
            sorts[word] += letter
    return dict(sorts)


def people_in(text, tagger):
    """The words that the tagger takes for names, when it reads all of the text."""
    words = list(re.finditer(r"[^\W_]+|\S", text))
    phrases = [words[start : start + 80] for start in range(0, len(words), 80)]
    read = tagger.odds([[word[0] for word in phrase] for phrase in phrases])
    pairs = (
        pair for phrase, odds in zip(phrases, read, strict=True) for pair in zip(phrase, odds, strict=False)
    )
    return [word.span() for word, (as_person, _) in pairs if as_person > 0.4]


def tagged(rows, cache):
    """Texts with the spans of their names."""
    if cache and cache.exists():
        return json.loads(cache.read_text())
    from detectors.deep.tagger import Tagger

    tagger, texts = Tagger(Deep().names_model, threads=1), []
    for family, count in PIECES.items():
        texts += random.Random(0).sample(
            [row.text[: corpus.PIECE] for row in rows if row.family == family], count
        )
    found = [(text, people_in(text, tagger)) for text in texts]
    if cache:
        cache.write_text(json.dumps(found))
    return found


def invented(labelled, ordinary):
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
        heading = " ".join(chance.choices(ordinary, k=chance.choice([1, 2, 2, 3])))
        firm = f"{english.last_name()} {chance.choice(ordinary)} {chance.choice(FIRMS.split())}"
        others = (
            heading,
            heading,
            heading,
            firm,
            f"{heading} {chance.choice(FIRMS.split())}",
            english.job(),
            english.bs(),
            english.catch_phrase(),
            english.country(),
            english.state(),
        )
        return chance.choice(
            [company, english.company(), english.company(), english.city(), english.word(), *others]
        ).title()

    def joined(pieces):
        text, spans = "", []
        for index, piece in enumerate(pieces):
            spans += [(len(text), len(text + piece))] * (index % 2)
            text += piece
        return text, spans

    for text, spans in labelled:
        for start, end in spans:
            yield joined(
                [
                    text[max(0, start - 30) : start].lower(),
                    person(full=" " in text[start:end]),
                    text[end:][:16].lower(),
                ]
            )
    for line in corpus.examples("named") * 8:
        line = re.sub("<thing>", lambda _: thing(), line.replace("\\n", "\n").replace("\\t", "\t"))
        line = re.sub("<person_street>", lambda _: fakers[chance.choice(LOCALES)].street_name(), line)
        pieces = re.split("(<person>|<surname>|<given>)", line)
        pieces[1::2] = [
            fakers[chance.choice(LOCALES)].last_name()
            if slot == "<surname>"
            else person(full=slot == "<person>" and chance.random() < 0.85)
            for slot in pieces[1::2]
        ]
        yield joined([piece.upper() for piece in pieces] if chance.random() < 0.05 else pieces)


def labelled_words(model, text, spans):
    """The features of each capitalized word, and whether it is in one of the spans."""
    raw = json_string(text)
    spans = [[len(json_string(text[:offset])) - 1 for offset in span] for span in spans]
    for run in RUN.finditer(raw):
        start, words = run.start(), run[0].decode().split(" ")
        sorts = list(map(model.sort_of, words))
        shared, each = model.features(words, sorts, tokens_beside(raw, *run.span()))
        for word, features in zip(words, each, strict=True):
            end = start + len(word.encode())
            yield shared + features, any(first < end and start < last for first, last in spans)
            start = end + 1


def fit(examples):
    """From features and whether their word is a name."""
    counts = Counter(feature for features, _ in examples for feature in features)
    vectorizer = DictVectorizer()
    matrix = vectorizer.fit_transform({f: 1 for f in features if counts[f] > 1} for features, _ in examples)
    model = LogisticRegression(C=0.5, max_iter=300).fit(matrix, [label for _, label in examples])
    weights = dict(zip(vectorizer.feature_names_, model.coef_[0].round(2).tolist(), strict=True))
    return train.largest(weights, FEATURES) | {"": round(model.intercept_[0], 2)}


def main():
    options = train.arguments(__doc__).parse_args()
    rows = (
        corpus.labelled(options.data)
        + corpus.harmless(options.prose)
        + corpus.from_packages(options.code, "train")
    )
    rows = [row for row in rows if not row.injection]
    lists, chance = word_lists(options.prose, rows), random.Random(0)
    thinned = lists | {key: {w for w in sorted(lists[key]) if chance.random() > UNLISTED} for key in "GF"}
    labelled = tagged(rows, options.cache and options.cache / "tagged.json")
    examples = [
        example
        for sorts, texts in (
            (lists, labelled),
            (thinned, invented(labelled, sorted(lists["C"] | lists["c"]))),
        )
        for model in [NameModel(sorts_of(sorts), {})]
        for text, spans in texts
        for example in labelled_words(model, text, spans)
    ]
    by_sort = defaultdict(list)
    for word, sort in sorted(sorts_of(lists).items()):
        by_sort[sort].append(word)
    train.ship("word_sorts.json", sorts={sort: " ".join(words) for sort, words in by_sort.items()})
    train.ship("names.json", weights=fit(examples))


if __name__ == "__main__":
    main()
