"""The inline detectors. Each module offers triggers: patterns to look for, and functions that confirm."""

from collections.abc import Callable, Mapping

from detectors.finding import Finding, MessageKind
from detectors.rules import (
    addresses,
    custom,
    encoded,
    fields,
    instructions,
    network,
    numbers,
    own,
    phones,
    secrets,
    tables,
)
from detectors.rules.field_types import FieldTypes
from detectors.scan import Scan, Trigger
from schemas.config.detection import CustomClass

Sweep = Callable[[Scan], None]  # reads a whole message, for what no trigger can announce


def assemble(
    classes: Mapping[str, CustomClass], scan_json: Callable[[bytes, MessageKind], list[Finding]]
) -> tuple[list[Trigger], list[Sweep]]:
    """Every trigger and sweep. `scan_json` reads the text that a rule has decoded."""
    types = FieldTypes(classes)
    modules = (own, network, numbers, phones, secrets, addresses, instructions)
    triggers = [trigger for module in modules for trigger in module.TRIGGERS]
    triggers += [*fields.triggers(types), *tables.triggers(types), *encoded.triggers(scan_json)]
    return triggers, [instructions.sweep, *custom.sweeps(classes)]
