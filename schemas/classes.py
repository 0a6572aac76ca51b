"""Data classes, and what a policy can do with them."""

from collections.abc import Mapping
from typing import Final, Literal

Action = Literal["pass", "redact", "pseudonymize", "block"]
Direction = Literal["arguments", "results"]

PII: Final = ("email", "phone", "credit_card", "iban", "us_ssn", "person", "location")
GROUPS: Final[Mapping[str, tuple[str, ...]]] = {"pii": PII}
CLASSES: Final = (*PII, "ip_address", "secret", "injection", "mask")

# The rule of every name that is found in free text, and not by a field's or a column's name.
PERSON_IN_PROSE: Final = "person.prose"

# What only the deep tier finds in free text.
DEEP_CLASSES: Final = ("person", "location", "injection")

# Tags images, audio and other binary content, which no detector reads.
MEDIA: Final = "media"

# Arguments block where results redact: silently changing what a tool writes would corrupt data.
DEFAULT_ACTIONS: Final[Mapping[Direction, Mapping[str, Action]]] = {
    "arguments": {"pii": "block", "secret": "block", "mask": "block"},
    "results": {"pii": "redact", "secret": "redact", "injection": "redact"},
}
