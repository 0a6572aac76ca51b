"""Runs the benchmarks that need no outside data: all of them, or one with its own options.

./run benchmark [gateway|pipeline|store|detection.speed [OPTION...]]
"""

import subprocess
import sys

ALL = ("gateway", "pipeline", "store", "detection.speed")

for name in sys.argv[1:2] or ALL:
    if name.startswith("-"):
        sys.exit(__doc__)
    print(f"\n## {name}\n", flush=True)
    if code := subprocess.call([sys.executable, "-m", f"tests.benchmarks.{name}", *sys.argv[2:]]):
        sys.exit(code)
