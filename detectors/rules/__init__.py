"""The inline detectors. Each module offers rules: a trigger for Hyperscan and a function that confirms."""

from collections.abc import Callable, Mapping

from detectors.finding import Finding, Kind
from detectors.page import Page, Rule
from detectors.rules import (
    addresses,
    custom,
    encoded,
    fields,
    injection,
    network,
    numbers,
    own,
    phones,
    roles,
    secrets,
    tables,
)
from schemas.config.detection import CustomClass

# Reads a whole page, for what no trigger can announce. It is also given the bytes as sent.
Sweep = Callable[[Page, bytes], None]


def assemble(
    classes: Mapping[str, CustomClass], scan: Callable[[bytes, Kind], list[Finding]]
) -> tuple[list[Rule], dict[Kind, list[Sweep]]]:
    """The rules, and the sweeps for each kind of message. `scan` reads text that a rule has decoded."""
    by_name = roles.roles(classes)
    custom_fields = [field for definition in classes.values() for field in definition.fields]
    chosen = [
        *own.RULES,
        *network.RULES,
        *numbers.RULES,
        *phones.RULES,
        *secrets.RULES,
        *addresses.RULES,
        *injection.RULES,
        *fields.rules(by_name, custom_fields),
        *tables.rules(by_name, custom_fields),
        *encoded.rules(scan),
    ]
    always = [injection.hidden_text, *custom.sweeps(classes)]
    return chosen, {"result": always, "arguments": always, "description": [*always, injection.every_string]}
