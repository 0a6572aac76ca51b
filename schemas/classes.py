"""Data classes, and what a policy can do with them."""

from collections.abc import Mapping
from typing import Final, Literal

Action = Literal["pass", "redact", "seal", "pseudonymize", "block"]
Direction = Literal["arguments", "results"]

# A class of the user's own may have one of these names, and then adds its rules to ours.
IDENTIFIERS: Final = ("date_of_birth", "passport", "bank_account", "national_id")
PII: Final = ("email", "phone", "credit_card", "iban", "us_ssn", "person", "location", *IDENTIFIERS)
GROUPS: Final[Mapping[str, tuple[str, ...]]] = {"pii": PII}
CLASSES: Final = (*PII, "ip_address", "secret", "injection", "mask")

# The rule of every name that is found in free text, and not by a field's or a column's name.
PERSON_IN_PROSE: Final = "person.prose"

# What the deep tier finds more of in free text.
DEEP_CLASSES: Final = ("person", "location", "injection")

# Tags images, audio and other binary content, which no detector reads.
MEDIA: Final = "media"

# A credential that opens nothing has this after its rule's name.
SAMPLE: Final = ".sample"
# Parts of a class that can have an action of their own.
SAMPLE_SECRET: Final = "secret.sample"
NARROWER: Final = {SAMPLE_SECRET: "secret", PERSON_IN_PROSE: "person"}

# The rules of a value that went back where it came from, of a pseudonym that travelled to a tool, and of
# their return in that call's reply.
SEAL_RESTORED, PSEUDONYM_RESTORED = RESTORED = ("seal.restored", "pseudonym.restored")
ECHO_OF_SEALED, ECHO_OF_PSEUDONYM = "seal.echoed", "pseudonym.echoed"

# Arguments block where results are masked: silently changing what a tool writes would corrupt data.
DEFAULT_ACTIONS: Final[Mapping[Direction, Mapping[str, Action]]] = {
    "arguments": {"pii": "block", "secret": "block", "mask": "block", PERSON_IN_PROSE: "pass"},
    "results": {"pii": "seal", "secret": "seal", "injection": "seal"},
}
