"""What a field's or a column's name says about its values, and whether a value agrees."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from detectors import names
from detectors.rules.numbers import passes_luhn
from detectors.rules.phones import is_phone
from detectors.rules.secrets import is_placeholder, looks_random
from detectors.scan import MAX_REMEMBERED_WORDS
from schemas.config.detection import CustomClass


class FieldType(NamedTuple):
    """The class and rule of a field's values, and the test that a value must pass."""

    cls: str
    rule: str
    accepts: Callable[[str], object]
    needs_company: bool = False  # counts only among other personal fields


_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_SEPARATORS = re.compile(r"[\W_]+")


def words_of(key: str) -> str:
    """`billingAddress`, `BILLING_ADDRESS` and `Billing address` all give `billing_address`."""
    return _SEPARATORS.sub("_", _HUMP.sub("_", key)).strip("_").lower()


_SENTENCE = re.compile(r"(?i).*\b(?:password|passphrase|the|your|must|is|of|to|for|required|invalid)\b")
_LOCATION_OF_A_SECRET = re.compile(
    r"(?:https?://|[au]rn:|[.~]?/[a-z]+/|0x[0-9a-fA-F]{40}\Z|[A-Z]+(?:_[A-Z0-9]+)+\Z)"
)


def _is_password(value: str) -> bool:
    return (
        len(value) >= 4
        and not is_placeholder(value)
        and not (" " in value and _SENTENCE.match(value, 0, 200))
    )


def _is_key(value: str) -> bool:
    return (
        len(value) >= 6
        and " " not in value
        and not (is_placeholder(value) or _LOCATION_OF_A_SECRET.match(value))
        and (len(value) >= 20 or not value.replace("_", "").replace(".", "").isalpha())
    )


def _is_token(value: str) -> bool:
    return len(value) >= 16 and _is_key(value) and looks_random(value)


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


_PHONE = re.compile(r"[\d+() ./-]{7,24}")
_PEOPLE = (
    "customer|client|patient|employee|contact|person|card_?holder|holder|recipient|sender|guest|passenger|student"
    "|applicant|candidate|beneficiary|owner|manager|doctor|physician|member|payee|payer|buyer|tenant|borrower"
    "|spouse|father|mother|parent|child|driver|attendee|insured|policy_?holder|billing|shipping|user|reviewer"
)
PEOPLE = re.compile(rf"(?i)(?:{_PEOPLE}|people|profile)s?\b".encode())

_TYPES = {
    r"(?:first|last|given|family|middle|maiden|sur|fore|f|l)_?name"
    r"|vorname|nachname|prenom|apellidos?": FieldType("person", "person.field", names.is_name_part),
    rf"(?:full|real|legal|birth|{_PEOPLE.replace('|user', '')})_?name"
    rf"|name_on_card|card_?holder|account_holder": FieldType("person", "person.field", names.is_full_name),
    rf"{_PEOPLE}|user_?name": FieldType("person", "person.field", names.is_known_name),
    r"(?<!_)name|display_?name": FieldType("person", "person.field", names.is_known_name, needs_company=True),
    r"street(?:_?(?:address|name|line))?_?\d?": FieldType("location", "location.field", _is_street),
    r"(?<!ip_)(?<!mac_)(?<!mail_)(?:addr|address|adresse|direccion)(?:_?line)?_?\d?|(?<!_)line_?1": FieldType(
        "location", "location.field", _is_address
    ),
    r"pass_?(?:word|phrase|code)|passwd|(?<=_)(?<!old_)pwd|(?:db|smtp|user"
    r"|admin|mysql|redis|ftp)_pass|[a-z]+password": FieldType("secret", "secret.field", _is_password),
    r"secret|(?:api|app|access|secret|private|signing|encryption|master"
    r"|account|subscription|auth|consumer)_?key"
    r"|(?:access|refresh|auth|api|bearer|session|id|bot|private|security"
    r"|oauth)_?token|[a-z]+secret|secret_key_base": FieldType("secret", "secret.field", _is_key),
    r"(?<!page_)(?<!next_)(?<!continuation_)(?<!progress_)(?<!sync_)(?<!resume_)(?<!pagination_)(?<!cursor_)"
    r"(?<!idempotency_)(?<!request_)(?<!client_)(?<!prev_)(?<!previous_)"
    r"(?<!forward_)(?<!backward_)(?<!start_)"
    r"(?<!starting_)(?<!skip_)(?<!delta_)(?<!paging_)(?<!change_)(?<!scroll_)(?<!after_)(?<!before_)token"
    r"|credentials?": FieldType("secret", "secret.field", _is_token),
    r"(?:(?:tele|cell)?phone|mobile|tel|fax|cell|contact(?=_n))(?:_?(?:number|no|home|work|\d))?": FieldType(
        "phone",
        "phone.labelled",
        lambda value: _PHONE.fullmatch(value) and is_phone(value.encode().removesuffix(b".0")),
    ),
    r"ssn|social(?:_security)?(?:_(?:number|no))?": FieldType(
        "us_ssn", "us_ssn.labelled", lambda value: len(_digits(value)) == 9
    ),
    r"(?:card|cc)(?:_?(?:number|num|no))?|pan": FieldType(
        "credit_card",
        "credit_card.labelled",
        lambda value: 11 < len(d := _digits(value)) < 20 and passes_luhn(d),
    ),
}
# Nothing in such a column is a finding, whatever it resembles.
_TYPES["version"] = VERSION = FieldType("", "", re.compile(r"[\d.]+").fullmatch)
_BY_PATTERN = [(re.compile(rf"(?<![a-z0-9])(?:{key})\Z"), field) for key, field in _TYPES.items()]

# Fields that make a record a person's.
PERSONAL = re.compile(rb"(?i)e-?mail|phone|mobile|ssn|birth|\bdob\b|gender|salary|iban|card|passport")

# For Hyperscan: how the names above end.
_ENDINGS = (
    rb"(?:first|last|given|family|middle|maiden|sur|fore|vor|nach|\bf"
    rb"|\bl)[ _-]?name|prenom|apellidos?|holder|on_card"
    rb"|(?:full|real|legal|birth|"
    + _PEOPLE.replace("|user", "").replace("_?", "[ _]?").encode()
    + rb")[ _-]?name"
    rb"|street|addr|address|adresse|direccion|(?:street|addr|address|line)[ _-]?\d|address_?line|street_?name"
    rb"|pass|password|passwd|phrase|passcode|pwd|secret|token|credentials?|key_base"
    rb"|(?:api|app|access|secret|private|signing|encryption|master"
    rb"|account|subscription|auth|consumer)[ _-]?key"
)
# These hold a person only when the value is a known name.
NAME_ENDINGS = (
    rb"name|customer|client|patient|employee|contact|person|recipient|guest|passenger|applicant|beneficiary"
)


def _is_filled(value: str) -> bool:
    return bool(value) and not value.startswith(("[CUSTOMS-", "customs1."))


class FieldTypes:
    """`of(name)` gives the type of any field or column. A user's own fields come first."""

    def __init__(self, classes: Mapping[str, CustomClass]) -> None:
        names = {words_of(name): cls for cls, definition in classes.items() for name in definition.fields}
        self._custom = {
            name.replace("_", ""): FieldType(cls, f"{cls}.field", _is_filled) for name, cls in names.items()
        }
        # For Hyperscan: how the names end, however their words are joined.
        self.endings = b"|".join([_ENDINGS, *(name.replace("_", "[ _.-]?").encode() for name in names)])
        self.of = lru_cache(MAX_REMEMBERED_WORDS)(self._of)

    def _of(self, name: bytes) -> FieldType | None:
        words = words_of(name.decode(errors="replace"))
        custom = self._custom.get(words.replace("_", ""))
        return custom or next((field for pattern, field in _BY_PATTERN if pattern.search(words)), None)
