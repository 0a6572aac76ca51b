"""Why a person's calls were made, and where a value went."""

from collections.abc import Iterable, Iterator
from typing import Final

from console.services.masking import without_names
from console.services.queries import Condition, Filter
from infra.store import Row, Store

MAX_SIGHTINGS: Final = 10_000

# What hides a value from the agent for good. Any other action but `pass` gives it a stand-in.
_WITHHOLDS: Final = ("redact", "block")


def timeline(store: Store, which: Filter, newest: int | None = None) -> Iterator[Row]:
    """A person's calls, each with the decision behind it: all in time order, or the `newest` newest first."""
    where = Condition.of(store, which)
    ids = {f"id{number}": person for number, person in enumerate({*where.values["person"]}) if person}
    theirs = " UNION ALL ".join(f"SELECT * FROM lineage_of(person = {{{name}:String}})" for name in ids)
    order = f"time DESC, call_id DESC LIMIT {newest:d}" if newest else "time, call_id"
    query = f"SELECT * FROM ({theirs}) WHERE {where.sql} ORDER BY {order}"
    return map(without_names, store.stream(query, where.values | ids) if ids else ())


def fingerprints_of(keys: Iterable[bytes], value: str) -> list[str]:
    """What to look a value up by, so that the value itself never reaches the store."""
    from detectors import fingerprint

    return [fingerprint(key, value.strip()) for key in keys]


def sightings(store: Store, fingerprints: list[str], which: Filter) -> list[Row]:
    """The most recent places where a value was seen, in time order.

    Each has its call's columns, `class`, `direction` (`sent`, `returned`, or `reported` in a span) and
    `action`, which is `block` whenever the message went no further. One that was sent also has `from_call`,
    `from_route` and `from_target`: the last call that delivered the value to the same person.
    """
    where = Condition.of(store, which)
    rows = store.query(
        f"""WITH
            found AS (
                SELECT DISTINCT chain, seq, class, action, call_id FROM fingerprints
                WHERE fingerprint IN (SELECT toFixedString(unhex(arrayJoin({{prints:Array(String)}})), 8))),
            holders AS (
                SELECT chain, seq, kind AS event, JSONExtractString(record, 'decision') AS own_decision,
                    JSONExtractUInt(record, 'n') = 0
                        OR JSONExtractString(record, 'step') = 'arguments' AS sent
                FROM records WHERE (chain, seq) IN (SELECT chain, seq FROM found)),
            theirs AS (
                SELECT call_id, kind, time, duration_us, person, agent, route, server, method, target,
                    decision, if(kind = 'call' AND s.outcome = '', 'unknown', s.outcome) AS outcome
                FROM summaries AS s FINAL
                WHERE call_id IN (SELECT call_id FROM found) AND kind != 'deep' AND {where.sql})
        SELECT DISTINCT
            theirs.call_id AS call_id, time, person, agent, route, server, method, target, decision, outcome,
            multiIf(kind = 'model', 'reported', sent, 'sent', 'returned') AS direction, class,
            if(multiIf(kind = 'model', 0, sent, outcome = 'not_forwarded',
                own_decision = '', decision = 'block', own_decision = 'block'),
                'block', seen.action) AS action,
            -- Restoring a stand-in modifies the message. In one that was blocked, that no longer shows.
            multiIf(seen.action = 'pseudonymize', 'restored', seen.action != 'pass', 'typed',
                transform(own_decision, ['pass', 'modify'], ['typed', 'restored'], 'either')) AS form,
            toUnixTimestamp64Micro(time) + if(sent OR event = 'message', 0, duration_us) AS seen_at
        FROM (SELECT * FROM holders JOIN found USING (chain, seq)) AS seen
        JOIN theirs ON theirs.call_id = seen.call_id
        ORDER BY seen_at DESC, call_id DESC, direction, class, action LIMIT {MAX_SIGHTINGS}""",
        where.values | {"prints": fingerprints},
    )
    rows = [without_names(row) for row in reversed(rows)]
    in_clear: dict[str, Row] = {}
    as_stand_in: dict[str, Row] = {}
    for row in rows:
        del row["seen_at"]
        person, action, form, source = row["person"], row["action"], row.pop("form"), None
        if row["direction"] == "sent":
            clear, stand_in = in_clear.get(person), as_stand_in.get(person)
            source = {"typed": clear, "restored": stand_in or clear, "either": clear or stand_in}[form]
        elif row["direction"] == "returned" and action not in _WITHHOLDS:
            (in_clear if action == "pass" else as_stand_in)[person] = row
        for name, column in (("from_route", "route"), ("from_target", "target"), ("from_call", "call_id")):
            row[name] = source[column] if source else ""
    return rows
