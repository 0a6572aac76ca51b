"""What a field's or a column's name says about its values, as data/fields.toml lists it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Final, NamedTuple

from detectors import credentials, data, names
from detectors.rules import identifiers
from detectors.rules.numbers import passes_luhn
from detectors.rules.phones import is_phone
from detectors.scan import MAX_REMEMBERED_WORDS
from schemas.config.detection import CustomClass

Test = Callable[[str], object]


class FieldType(NamedTuple):
    """The class and rule of a field's values, and the test that a value must pass."""

    cls: str
    rule: str
    accepts: Test
    accepts_among_personal: Test = lambda _: False  # a looser test, beside fields such as `email`


_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_SEPARATORS = re.compile(r"[\W_]+")
_PHONE = re.compile(r"[\d+() ./-]{7,24}")
_STREET = re.compile(
    r"(?=(?:.*[\s,#.-])?\d)(?=.*[^\W\d]{3})(?!.*(?:://|@|[<>{}=!$;]|\w:\d))[\w#].* .", re.DOTALL
)


def _is_address(value: str) -> bool:
    return (
        len(value) <= 240
        and bool(_STREET.match(value))
        and (value[0].isdigit() or not value.islower())
        and "CUSTOMS-" not in value
    )


def _is_street(value: str) -> bool:
    return _is_address(value) or (
        " " in value and value.istitle() and len(value) <= 80 and "Address" not in value
    )


def _digits(value: str) -> bytes:
    digits = value.encode().removesuffix(b".0").translate(None, b" .-")
    return digits if digits.isdigit() else b""


_TESTS: Final[Mapping[str, Test]] = {
    "name_part": names.is_name_part,
    "full_name": names.is_full_name,
    "street": _is_street,
    "address": _is_address,
    "password": credentials.is_password,
    "key": credentials.is_key,
    "token": credentials.is_token,
    "basic": credentials.basic_password,
    "phone": lambda value: _PHONE.fullmatch(value) and is_phone(value.encode().removesuffix(b".0")),
    "ssn": lambda value: len(_digits(value)) == 9,
    "card": lambda value: 11 < len(digits := _digits(value)) < 20 and passes_luhn(digits),
}

_FILE = data.load("fields.toml")
_PEOPLE = "|".join(_FILE["people"].split())
_NAME_WORDS = "name nombre nome nom naam 名前 名字 이름 (и|И)мя"

PEOPLE: Final = re.compile(rf"(?:{_PEOPLE}|user|author|people|profile|staff)s?\b".encode())
PERSONAL: Final = re.compile("|".join(_FILE["personal"].split()).encode())
# For Hyperscan: the fields that hold a person only when the value looks like a name.
NAME_ENDINGS: Final = f"{identifiers.label_pattern(_NAME_WORDS)}|{_PEOPLE}".encode()

NAME: Final = FieldType("person", "person.field", names.is_known_name, names.is_full_name)
SESSION: Final = FieldType("secret", "secret.cookie", credentials.is_token)
VERSION: Final = FieldType("", "", re.compile(r"[\d.]+").fullmatch)  # nothing in such a column is a finding


class _Entry(NamedTuple):
    names: str
    field: FieldType
    unless: Sequence[str] = ()
    in_keys: bool = False


@cache
def _name_pattern(names: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{identifiers.label_pattern(names)})\Z")


def _any_accepts(candidates: Sequence[identifiers.Identifier]) -> FieldType:
    cls, rule = candidates[0].cls, candidates[0].rule if len(candidates) == 1 else "national_id.labelled"
    return FieldType(cls, rule, lambda value: any(each.accepts(value) for each in candidates))


_ENTRIES: Final = [
    *(
        _Entry(
            entry["names"].replace("{people}", _PEOPLE),
            FieldType(entry["rule"].partition(".")[0], entry["rule"], _TESTS[entry["accepts"]]),
            entry.get("unless", "").split(),
            entry.get("in_keys", True),
        )
        for entry in _FILE["fields"]
    ),
    *(
        _Entry(f"({'|'.join(labels.split())})(_(number|num|no|nr|id))?", _any_accepts(candidates))
        for labels, candidates in identifiers.BY_LABELS.items()
    ),
    _Entry(f"^({'|'.join(_NAME_WORDS.split())}) (display|user|author)_name", NAME),
    _Entry("version", VERSION),
]
_TOO_COMMON_TO_LOOK_FOR: Final = [_Entry(_PEOPLE, NAME)]


def _endings(names: str) -> bytes:
    return b"(?i:%b)" % re.sub(r"\[a-z\]\*|\^", "", identifiers.label_pattern(names)).encode()


def _words_of(name: str) -> str:
    """`billingAddress`, `BILLING_ADDRESS` and `Billing address` all give `billing address`."""
    return _SEPARATORS.sub(" ", _HUMP.sub(" ", name)).strip().lower()


def _is_filled(value: str) -> bool:
    return bool(value) and not value.startswith("[CUSTOMS-")


class FieldTypes:
    """`of(name)` gives the type of any field or column. A user's own fields come first."""

    def __init__(self, classes: Mapping[str, CustomClass]) -> None:
        own = {_words_of(name): cls for cls, definition in classes.items() for name in definition.fields}
        self._custom = {
            name.replace(" ", ""): FieldType(cls, f"{cls}.field", _is_filled) for name, cls in own.items()
        }
        self.of = lru_cache(MAX_REMEMBERED_WORDS)(self._of)

        custom = _Entry(" ".join(name.replace(" ", "_") for name in own), NAME, in_keys=True)
        entries = [*_ENTRIES, custom] if own else _ENTRIES
        # For Hyperscan, which is fast only while each pattern has few alternatives: how the names end.
        self.column_endings = [_endings(entry.names) for entry in entries]
        self.key_endings = [_endings(entry.names) for entry in entries if entry.in_keys]

    def _of(self, name: bytes) -> FieldType | None:
        words = _words_of(name.decode(errors="replace"))
        if custom := self._custom.get(words.replace(" ", "")):
            return custom
        for entry in _ENTRIES + _TOO_COMMON_TO_LOOK_FOR:
            if found := _name_pattern(entry.names).search(words):
                qualifier = words[: found.start()].rstrip().rpartition(" ")[2]
                # `DRIVE_TOKEN` in an environment is a credential, and `drive_token` in a record is an id.
                return None if qualifier in entry.unless and not name.endswith(b"_TOKEN") else entry.field
        return None
