"""The canned upstream, as a stdio server. Its argument is the size of a result."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import payloads
from wire import CannedUpstream

upstream = CannedUpstream()
upstream.set([payloads.result("orders", int(sys.argv[1]), seed) for seed in range(8)])
for line in sys.stdin.buffer:
    if reply := upstream.answer(b"", line).partition(b"\r\n\r\n")[2]:
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()
