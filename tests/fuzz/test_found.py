"""Each fuzzing target on its first inputs, and on every input that has ever broken it."""

from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_target(target):
    for data in TARGETS[target]:
        target(data)
    for path in Path(__file__).with_name("found").glob(f"{target.__name__}-*"):
        target(path.read_bytes())
