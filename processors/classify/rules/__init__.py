"""The inline detectors. Each module offers rules: a trigger for Hyperscan and a function that confirms."""

from collections.abc import Callable, Mapping

from processors.classify.finding import Finding, Kind
from processors.classify.page import Page, Rule
from processors.classify.rules import network, numbers, own
from schemas.config.detection import CustomClass

# Reads a whole page, for what no trigger can announce. It is also given the bytes as sent.
Sweep = Callable[[Page, bytes], None]


def assemble(
    classes: Mapping[str, CustomClass], scan: Callable[[bytes, Kind], list[Finding]]
) -> tuple[list[Rule], dict[Kind, list[Sweep]]]:
    return [*own.RULES, *network.RULES, *numbers.RULES], {"result": [], "arguments": [], "description": []}
