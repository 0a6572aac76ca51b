"""Checks that the tables which queries read still agree with the records and bodies they derive from.

Each is derived again inside ClickHouse, with the SELECT that this program ships, and rows are compared by
a hash whose key is new on every run.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Final

from infra.store import Store
from schemas.bundle import Damage
from schemas.migrations import derivation

WINDOW_RECORDS: Final = 16_384
SAMPLE_RECORDS: Final = 1024  # one id in so many sets the windows' edges
MAX_SUSPECTS: Final = 1000
# A row that was being written, erased or expired differs for a moment. Damage stays.
SECOND_LOOKS: Final = (0.3, 0.7, 1.5)

# The chains are walked meanwhile, on another core, and large blocks would only cost memory.
_FRUGAL: Final = "SETTINGS max_threads = 1, max_block_size = 4096"
_PLAIN_SUMMARY: Final = "* EXCEPT (argument_classes, result_classes, deep_classes)"
_CLASSES: Final = "arraySort(argument_classes), arraySort(result_classes), arraySort(deep_classes)"


def _differences(table: str, source: str, where: str, key: str, columns: str = "*") -> str:
    """The values of `key` under which the table and its derivation differ."""
    secret = tuple(secrets.randbits(63) + 2**63 for _ in range(2))
    digest = f"{key} AS key, sipHash64Keyed({secret}, formatRow('RowBinary', {columns}))"
    final = "" if table == "summaries" else "FINAL"  # its derivation drops repeats itself
    return f"""
        SELECT key FROM (
            SELECT {digest} AS digest, 1 AS side FROM (
                WITH {source} AS (SELECT * FROM {{database:Identifier}}.{source} {final} WHERE {where})
                {derivation(table)})
            UNION ALL
            SELECT {digest} AS digest, 0 AS side FROM (SELECT * FROM {table} FINAL WHERE {where})
        )
        GROUP BY key HAVING sumIf(digest, side) != sumIf(digest, NOT side)
        ORDER BY key LIMIT {MAX_SUSPECTS} {_FRUGAL}"""


def _lasting(suspects: list[Any], look_again: Callable[[list[Any]], list[Any]]) -> list[Any]:
    for pause in SECOND_LOOKS:
        if suspects:
            time.sleep(pause)
            suspects = look_again(suspects)
    return suspects


def _call_windows(store: Store) -> Iterator[str]:
    """Conditions that part all possible call ids, so that a row with no records behind it is met too."""
    bounds = store.query(
        f"""SELECT DISTINCT hex(call_id) AS bound FROM (
            SELECT call_id, row_number() OVER (ORDER BY call_id) AS place
            FROM records WHERE seq % {SAMPLE_RECORDS} = 0 AND call_id != ''
        ) WHERE place % {WINDOW_RECORDS // SAMPLE_RECORDS} = 0 ORDER BY bound {_FRUGAL}"""
    )
    edges = ["", *(row["bound"] for row in bounds), None]
    for low, high in itertools.pairwise(edges):
        yield f"call_id >= unhex('{low}')" + (f" AND call_id < unhex('{high}')" if high else "")


def check(store: Store, *, bodies: bool, stop: threading.Event) -> list[Damage]:
    """The first damage in each derived table."""
    database = store.value("SELECT currentDatabase()")

    def keys(query: str, suspects: list[Any] | None = None) -> list[Any]:
        return [row["key"] for row in store.query(query, {"database": database, "suspects": suspects or []})]

    def by_call(table: str, columns: str, conditions: Iterator[str]) -> Iterator[Damage]:
        again = _differences(table, "records", "call_id IN {suspects:Array(String)}", "call_id", columns)
        for where in itertools.takewhile(lambda _: not stop.is_set(), conditions):
            suspects = keys(_differences(table, "records", where, "call_id", columns))
            for call in _lasting(suspects, lambda suspects: keys(again, suspects))[:1]:
                first = "SELECT chain, seq FROM records WHERE call_id = {call:String} ORDER BY seq LIMIT 1"
                place = next(iter(store.query(first, {"call": call})), {})
                problem = f"its row in `{table}` is not what its records give"
                yield Damage("edited column", problem, place.get("chain", ""), place.get("seq"), call)

    def by_position() -> Iterator[Damage]:
        among = " IN {suspects:Array(Tuple(String, UInt64))}"
        run, position = "(toString(chain), intDiv(seq, 256))", "(toString(chain), seq)"
        if runs := keys(_differences("fingerprints", "bodies", "1", run)):
            suspects = keys(_differences("fingerprints", "bodies", run + among, position), runs)
            again = _differences("fingerprints", "bodies", position + among, position)
            for chain, seq in _lasting(suspects, lambda suspects: keys(again, suspects)):
                yield Damage(
                    "edited column", "its rows in `fingerprints` are not what its body gives", chain, seq
                )

    checks = [
        by_call("summaries", f"{_PLAIN_SUMMARY}, {_CLASSES}", _call_windows(store)),
        by_call("classified", "*", iter(["1"])),
        *([by_position()] if bodies else []),
    ]
    return [damage for found in checks if not stop.is_set() for damage in itertools.islice(found, 1)]
