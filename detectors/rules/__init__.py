"""The inline detectors. Each module offers triggers: patterns to look for, and functions that confirm."""

from collections.abc import Callable, Mapping

from detectors.rules import (
    addresses,
    custom,
    encoded,
    fields,
    identifiers,
    instructions,
    network,
    numbers,
    own,
    people,
    phones,
    secrets,
    tables,
)
from detectors.rules.field_types import FieldTypes
from detectors.scan import Scan, Trigger
from schemas.config.detection import CustomClass

Sweep = Callable[[Scan], None]  # reads a whole message, for what no trigger can announce


def assemble(
    classes: Mapping[str, CustomClass], scan_inside: encoded.ScanInside
) -> tuple[list[Trigger], list[Sweep]]:
    """Every trigger and sweep. `scan_inside` reads the text that a rule has decoded."""
    types = FieldTypes(classes)
    modules = (own, network, numbers, identifiers, phones, secrets, addresses, people, instructions)
    triggers = [trigger for module in modules for trigger in module.TRIGGERS]
    triggers += [*fields.triggers(types), *tables.triggers(types), *encoded.triggers(scan_inside)]
    return triggers, [instructions.sweep, *custom.sweeps(classes)]
