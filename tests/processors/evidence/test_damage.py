"""Someone who can write to ClickHouse changes the record, and verification names what and where."""

import shutil
from hashlib import sha256

import pytest

from infra.store import checkpoints
from processors.evidence.stored import verify_store
from processors.evidence.verifier import PROGRESS_RECORDS
from schemas import chain
from schemas.chain import DAY_US, Signer, Trust, public_keys
from tests.support.traffic import finding


@pytest.fixture
def trail(trail):
    """Chain `a` has records 0 to 11, signed at 3, 7 and 11. Chain `b` has two."""
    trail.behind = 10_000_000
    for person in ("ada", "bob", "ada"):
        trail.calls(2, person, findings=[finding("jane@example.com")], closing={"classes": ["email"]})
        trail.behind -= 2_000_000
    trail.calls(1, source="b")
    return trail


def change(trail, *statements):
    name, call = trail.chain(), trail.store.value("SELECT call_id FROM records WHERE seq = 4")
    for statement in statements:
        statement = statement.replace("@call", f"call_id = '{call}'")
        trail.store.command(statement.replace("@a", f"chain = '{name}'"))


def found(report):
    return [(each.kind, each.seq) for each in report.damage]


SWAP = [
    "INSERT INTO records SELECT * REPLACE (111 - seq AS seq) FROM (SELECT * FROM records WHERE seq IN (5,6))",
    "ALTER TABLE records DELETE WHERE seq IN (5, 6)",
    "INSERT INTO records SELECT * REPLACE (seq - 100 AS seq) FROM (SELECT * FROM records WHERE seq > 99)",
    "ALTER TABLE records DELETE WHERE seq > 99",
]
EDIT = "ALTER TABLE records UPDATE record = replaceOne(record, 'get_customer', 'get_weather') WHERE @a AND "
CASES = {
    "record": ([EDIT + "seq = 5"], "edited record", 5),
    "first record": ([EDIT + "seq = 0"], "edited record", 0),
    "last record": ([EDIT + "seq = 11"], "edited record", 11),
    "record's column": (
        ["ALTER TABLE records UPDATE person = 'eve' WHERE @a AND seq = 5"],
        "edited column",
        5,
    ),
    "body": (["ALTER TABLE bodies UPDATE body = '{}' WHERE @a AND seq = 5"], "edited body", 5),
    "body's column": (
        ["INSERT INTO bodies SELECT * REPLACE ('eve' AS person) FROM bodies WHERE seq = 4"],
        "edited column",
        4,
    ),
    "no body": (["ALTER TABLE bodies DELETE WHERE @a AND seq = 5"], "removed body", 5),
    "deletion": (["ALTER TABLE records DELETE WHERE @a AND seq = 5"], "deleted record", 5),
    "deletion at a checkpoint": (["DELETE FROM records WHERE @a AND seq = 7"], "deleted record", 7),
    "reordering": (SWAP, "reordered records", 5),
    "tail": (["ALTER TABLE records DELETE WHERE @a AND seq > 9"], "cut tail", 10),
    "false expiry": (["ALTER TABLE records DELETE WHERE @a AND seq < 4"], "false expiry", 3),
    "beginning": (["ALTER TABLE records DELETE WHERE @a AND seq < 2"], "false expiry", 0),
    "all records": (["ALTER TABLE records DELETE WHERE @a"], "missing chain", None),
    "checkpoint's column": (
        ["INSERT INTO checkpoints SELECT * REPLACE (time + 9 AS time) FROM checkpoints WHERE seq = 11"],
        "edited column",
        11,
    ),
    "checkpoint": (
        ["ALTER TABLE checkpoints UPDATE signed = replaceOne(signed, 'head', 'idle') WHERE @a AND seq = 7"],
        "bad signature",
        7,
    ),
}
COLUMNS = {
    "decision": ("ALTER TABLE summaries UPDATE decision = 'block' WHERE @call", 4),
    "classes": ("ALTER TABLE summaries UPDATE result_classes = [] WHERE @call", 4),
    "hidden call": ("ALTER TABLE summaries DELETE WHERE @call", 4),
    "invented call": ("INSERT INTO summaries (call_id, person, kind) VALUES ('zz', 'eve', 'call')", None),
    "hidden value": ("ALTER TABLE fingerprints DELETE WHERE seq = 5", 5),
    "invented progress": ("INSERT INTO classified VALUES ('a', 0, 11, 'x')", None),
}


def test_an_untouched_trail_verifies(trail):
    report = trail.verify()
    assert (report.damage, report.records, report.bodies, len(report.ends)) == ([], 14, 14, 2)


def test_verification_reports_its_progress(trail):
    trail.calls(PROGRESS_RECORDS // 2)
    told = []
    trail.verify(progress=told.append)
    assert told == sorted(told) and told[-1] > PROGRESS_RECORDS


@pytest.mark.parametrize("case", CASES)
def test_damage_is_named(trail, case):
    statements, kind, seq = CASES[case]
    change(trail, *statements)
    assert found(trail.verify()) == [(kind, seq)]


@pytest.mark.parametrize("case", COLUMNS)
def test_an_edited_query_column_is_named(trail, case):
    statement, seq = COLUMNS[case]
    change(trail, statement)
    assert found(trail.verify()) == [("edited column", seq)]


def test_a_tail_cut_with_its_checkpoints_shows_against_the_one_kept_outside(trail):
    change(
        trail, *(f"ALTER TABLE {table} DELETE WHERE @a AND seq > 7" for table in ("records", "checkpoints"))
    )
    assert found(trail.verify()) == [("cut tail", 8)]


def test_a_chain_removed_everywhere_shows_because_the_others_list_it(trail):
    name = trail.chain()
    change(trail, *(f"ALTER TABLE {table} DELETE WHERE @a" for table in ("records", "bodies", "checkpoints")))
    (checkpoints.folder(trail.config) / f"{name}.json").unlink()
    assert [(each.kind, each.chain) for each in trail.verify().damage] == [("missing chain", name)]


def test_an_anchor_must_be_old_enough_even_if_it_is_signed(trail):
    signed = trail.store.value(f"SELECT signed FROM checkpoints WHERE chain = '{trail.chain()}' AND seq = 3")
    anchor = chain.Checkpoint.open(signed, trail.trust).reissue(trail.signer, role="anchor")
    checkpoints.save(trail.store, [anchor])
    change(trail, "ALTER TABLE records DELETE WHERE @a AND seq < 4")
    assert found(trail.verify(clock=lambda: anchor.time + 183 * DAY_US)) == [("false expiry", 3)]


@pytest.mark.parametrize(("start", "named"), [(0, 0), (5, 4)])
def test_a_chain_rewritten_with_fitting_links_is_caught(trail, start, named):
    name, previous = trail.chain(), chain.GENESIS
    rows = trail.store.query(f"SELECT * FROM records WHERE chain = '{name}' ORDER BY seq")
    rows[start]["record"] = rows[start]["record"].replace("get_customer", "get_weather")
    for row in rows:
        digest = sha256(row["record"].encode()).digest()
        row["hash"] = previous = chain.link(previous, bytes.fromhex(name), row["seq"], digest)
    change(trail, "ALTER TABLE records DELETE WHERE @a")
    trail.store.insert("records", {column: [row[column] for row in rows] for column in rows[0]})
    assert found(trail.verify()) == [("rewritten chain", named)]


def test_a_rollback_by_the_keys_holder_shows_against_an_auditors_checkpoint(trail):
    auditors = trail.kept()
    for table in ("records", "bodies", "checkpoints", "summaries", "fingerprints"):
        trail.store.command(f"TRUNCATE TABLE {table}")
    shutil.rmtree(checkpoints.folder(trail.config))
    trail.restart()
    trail.logs["a"][4:8] = trail.events() + trail.events()
    trail.deliver(0)
    trail.deliver(0, source="b")
    assert trail.verify().damage == []
    # The holder's own copies sign the same positions, and must not stand in for the auditor's.
    for kept in (auditors, auditors + trail.kept()):
        report = verify_store(trail.store, trail.trust, kept)
        assert [each.kind for each in report.damage] == ["rewritten chain"]


def test_a_wrong_key_is_named(trail):
    assert [each.kind for each in verify_store(trail.store, Trust(public_keys([bytes(32)]))).damage] == [
        "wrong key"
    ]


def test_an_erasure_that_we_did_not_sign_excuses_nothing(trail):
    trail.store.insert(
        "erasures", {"signed": [Signer(bytes(32)).sign("erasure", time=trail.now(), person="bob")]}
    )
    change(trail, "ALTER TABLE bodies DELETE WHERE @a AND seq = 5")
    assert [each.kind for each in trail.verify().damage] == ["wrong key"]


def test_old_checkpoints_verify_after_a_rotation(trail):
    trail.keys.rotate("checkpoint")
    trail.calls(1)
    assert trail.store.value("SELECT uniqExact(JSONExtractString(signed, 'key')) FROM checkpoints") == 2
    assert trail.verify().damage == trail.verify_export().damage == []
