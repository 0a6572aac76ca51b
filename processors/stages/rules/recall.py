"""What a source held before this worker took it up, so that a sequence may span a restart or a rebalance.

It is read from the store in the background: alerts wait only a moment for it, and flow while it is away.
"""

import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final

import orjson

from infra.store import Store
from schemas import events
from schemas.errors import CustomsError
from schemas.events import Findings, Record
from schemas.log import Entry

logger = logging.getLogger(__name__)

MAX_ENTRIES: Final = 200_000  # for each source
WAIT_SECONDS: Final = 3
RETRY_SECONDS: Final = 0.5
# How long the ledger, which may have been further behind, gets to store what the rules had already read.
PATIENCE_SECONDS: Final = 60

Earlier = tuple[Record, Sequence[Findings]]

_REACHED: Final = "SELECT max(last) + 1 FROM chains WHERE source = {source:String}"
# A call's id begins with its time.
_RANGE: Final = """chain IN (SELECT chain FROM chains WHERE source = {source:String})
    AND seq >= {start:UInt64} AND seq < {stop:UInt64} AND call_id >= {oldest:String}"""
_EVENTS: Final = f"""
    SELECT record, findings FROM records
    LEFT ANY JOIN (
        SELECT chain, seq, JSONExtractRaw(body, 'findings') AS findings FROM bodies
        WHERE {_RANGE} AND position(body, '"fingerprints"') > 0
    ) AS found USING (chain, seq)
    WHERE {_RANGE} AND kind IN ('call', 'message', 'close', 'findings')
        AND (findings != '' OR (kind = 'call' AND position(record, '"labels"') > 0))
    ORDER BY seq"""


class Recall:
    def __init__(self, store: Store, seconds: float) -> None:
        self._store, self._span = store, int(seconds * 1e6)
        self._next: dict[str, int] = {}
        self._arrived: queue.SimpleQueue[list[Earlier]] = queue.SimpleQueue()

    def before(self, runs: dict[str, list[Entry]]) -> Iterator[Earlier]:
        """Asks for what precedes each source's entries, unless it was just seen. Gives what has arrived."""
        threads = []
        for source, run in runs.items():
            if run[0].offset > (start := self._next.get(source, 0)):
                offsets = range(max(start, run[0].offset - MAX_ENTRIES), run[0].offset)
                threads.append(threading.Thread(target=self._fetch, args=(source, offsets), daemon=True))
                threads[-1].start()
            self._next[source] = run[-1].offset + 1
        deadline = time.monotonic() + WAIT_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())
        while not self._arrived.empty():
            yield from self._arrived.get()

    def _fetch(self, source: str, offsets: range) -> None:
        oldest = f"{max(0, events.now() - self._span) // 1000:012x}"
        values = {"source": source, "start": offsets.start, "stop": offsets.stop, "oldest": oldest}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(CustomsError):  # the ledger reports an outage
                if self._store.value(_REACHED, {"source": source}) >= offsets.stop:
                    rows = self._store.stream(_EVENTS, values)
                    parsed = [(orjson.loads(r["record"]), orjson.loads(r["findings"] or "[]")) for r in rows]
                    self._arrived.put(parsed)
                    return
            time.sleep(RETRY_SECONDS)
        logger.warning("the rules that span calls start afresh on %s: the store lacks its past", source)
