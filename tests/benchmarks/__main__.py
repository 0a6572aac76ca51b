"""Runs every benchmark that needs no prepared data, or one with its own arguments.

./run benchmark [NAME [ARGUMENT...]]
"""

import subprocess
import sys

ALL = [["gateway"], ["hostile"], ["pipeline"], ["store", "sink"], ["store", "growth"], ["detection.speed"]]

for name, *arguments in [sys.argv[1:]] if sys.argv[1:] else ALL:
    if name.startswith("-"):
        sys.exit(__doc__)
    print(f"\n## {name}\n", flush=True)
    if code := subprocess.call([sys.executable, "-m", f"tests.benchmarks.{name}", *arguments]):
        sys.exit(code)
