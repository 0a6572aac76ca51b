"""Fuzzes one of the targets. Needs `pip install atheris`.

    python -m tests.fuzz TARGET -max_total_time=120

The targets are framing, headers, editing, masking, stdio, stand_ins, destinations and bundles.
An input that fails is saved in tests/fuzz/found, where the tests run it from then on.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["detectors", "gateway", "processors", "schemas"]):
    from tests.fuzz.targets import TARGETS

program, name, *options = sys.argv
(target,) = (each for each in TARGETS if each.__name__ == name)
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(TARGETS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    found = Path(__file__).with_name("found") / name
    atheris.Setup([program, corpus, f"-artifact_prefix={found}-", "-timeout=20", *options], target)
    atheris.Fuzz()
