"""The chain is a pure function of the log, whatever happens to the workers."""

import itertools
import random

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infra.store import StoreUnavailable
from processors.stages.ledger import IDLE_CHECKPOINT_US, Ledger
from schemas import chain, events
from schemas.log import Entry, Topic
from tests.support.traffic import call_events
from tests.support.trail import open_trail


def rules(outgoing):
    alerts = (orjson.loads(each.value) for each in outgoing if each.topic is Topic.PIPELINE_ALERTS)
    return [alert["finding_info"]["analytic"]["name"] for alert in alerts]


def links(trail):
    return trail.store.query("SELECT DISTINCT chain, seq, hash FROM records ORDER BY ALL")


def test_replays_restarts_and_a_zombie_write_one_chain(trail):
    trail.logs["a"] = [event for _ in range(60) for event in trail.events()]
    entries = [Entry("a", offset, value) for offset, value in enumerate(trail.logs["a"])]
    zombie, dice, done = Ledger(trail.ledger.context), random.Random(7), 0
    while done < len(entries):
        start, stop = dice.randint(max(0, done - 9), done), done + dice.randint(1, 20)
        if dice.random() < 0.4:
            trail.restart()
        assert not rules(trail.deliver(start, stop))
        assert not rules(zombie.process(entries[start : start + dice.randint(1, 9)][: stop - start]))
        done = stop
    assert [row["seq"] for row in links(trail)] == list(range(120))
    report = trail.verify()
    assert (report.damage, report.records, report.unsigned, len(trail.rows())) == ([], 120, 0, 60)


@pytest.mark.parametrize("table", ["records", "bodies", "checkpoints"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_batch_that_failed_half_way_is_simply_given_again(trail, monkeypatch, table, restart):
    trail.calls(2)
    insert = trail.store.insert

    def failing(name, columns):
        insert(name, columns)
        if name == table:
            raise StoreUnavailable("the reply was lost")

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(trail.store, "insert", failing)
        trail.calls(2)
    if restart:
        trail.restart()
    assert not rules(trail.deliver(4))
    report = trail.verify()
    assert (report.damage, report.records, report.bodies, report.unsigned) == ([], 8, 8, 0)


def test_a_checkpoint_is_issued_at_least_every_1024_records(trail):
    trail.calls(1300)
    signed = [row["seq"] for row in trail.store.query("SELECT seq FROM checkpoints FINAL ORDER BY seq")]
    assert signed == [1023, 2047, 2599]


def test_a_silent_chain_is_vouched_for_without_checkpoints_piling_up(trail):
    trail.behind = 10 * IDLE_CHECKPOINT_US
    trail.calls(1)
    trail.restart()
    trail.ledger.caught_up = {"a"}
    for _ in range(5):
        trail.behind -= 2 * IDLE_CHECKPOINT_US
        before = trail.now()
        trail.tick()
        assert trail.verify().complete_to >= before
    assert trail.store.value("SELECT count() FROM checkpoints FINAL") == 2


def test_a_source_that_was_taken_away_is_not_vouched_for(trail):
    trail.calls(1)
    trail.ledger.caught_up = set()
    trail.behind = -2 * IDLE_CHECKPOINT_US
    trail.tick()
    assert trail.store.value("SELECT count() FROM checkpoints WHERE role = 'idle'") == 0


@pytest.mark.parametrize("within_a_batch", [False, True])
def test_lost_entries_start_a_new_chain_in_the_open(trail, within_a_batch):
    trail.calls(1)
    entries = [
        Entry("a", at, value)
        for at, value in zip((2, 3, 10, 11), trail.events() + trail.events(), strict=True)
    ]
    batches = [entries] if within_a_batch else [entries[:2], entries[2:]]
    assert rules(itertools.chain(*map(trail.ledger.process, batches))) == ["chain.gap"]
    before = links(trail)
    trail.restart()
    assert not rules(trail.ledger.process(entries))
    assert links(trail) == before
    report = trail.verify()
    assert (report.damage, report.notes) == ([], ["gap: offsets 4 to 9 of a are in no chain"])
    assert sorted((end.seq, end.role) for end in report.ends.values()) == [(3, "final"), (11, "head")]


@pytest.mark.parametrize("kept", [0, 4], ids=["recreated topic", "restored backup"])
def test_a_log_that_no_longer_matches_starts_a_new_chain(trail, kept):
    trail.calls(4)
    trail.logs["a"][kept:] = trail.events() + trail.events()
    trail.restart()
    assert rules(trail.deliver(max(0, kept - 2))) == ["chain.restarted"]
    trail.restart()
    trail.calls(4)  # passes the old chain's end
    report = trail.verify()
    assert (report.damage, len(report.ends), report.records, len(trail.rows())) == ([], 2, 20, 10)


def test_a_store_that_lost_its_rows_is_filled_again_by_a_replay(trail):
    trail.calls(3)
    before = links(trail)
    for table in ("records", "bodies", "checkpoints", "summaries"):
        trail.store.command(f"TRUNCATE TABLE {table}")
    trail.restart()
    assert not rules(trail.deliver(0, 2) + trail.deliver(2))
    assert links(trail) == before
    assert trail.verify().damage == []
    assert trail.verify_export().records == 6


def test_rows_added_to_the_store_are_never_signed(trail, monkeypatch):
    monkeypatch.setattr("processors.evidence.stored.SIGNING_SECONDS", 0)
    trail.calls(1)
    name, previous = trail.chain(), links(trail)[-1]["hash"]
    record = events.split(trail.events("mallory")[0])[0]
    forged = chain.link(previous, bytes.fromhex(name), 2, chain.sha256(record).digest())
    trail.store.insert("records", {"chain": [name], "seq": [2], "hash": [forged], "record": [record]})
    assert trail.verify().damage[0].seq == 2
    trail.store.command(
        "ALTER TABLE records UPDATE call_id = JSONExtractString(record, 'call'), "
        "kind = 'call', person = 'mallory' WHERE seq = 2"
    )
    assert [(each.kind, each.seq) for each in trail.verify(bodies=False).damage] == [("unsigned record", 2)]
    trail.restart()
    trail.calls(1)
    assert [(each.kind, each.seq) for each in trail.verify().damage] in (
        [("edited record", 2)],
        [("edited column", 2)],
    )
    assert trail.kept()[0].seq == 3


def test_closing_a_journal_stops_it_holding_back_the_complete_time(trail):
    trail.calls(1, source="journal")
    trail.ledger.retire("journal")
    trail.ledger.retire("journal")
    before = trail.now()
    trail.calls(1, source="partition")
    assert trail.verify().complete_to >= before
    assert trail.store.value("SELECT count() FROM checkpoints WHERE role = 'final'") == 1


def test_with_kafka_checkpoints_go_to_the_topic_and_come_back(tmp_path):
    with open_trail(tmp_path, "kafka: {bootstrap: '127.0.0.1:1'}") as trail:  # never contacted
        trail.calls(2)
        [message] = trail.sent
        assert (message.topic, message.key) == (Topic.CHECKPOINTS, trail.chain())
        trail.store.command("TRUNCATE TABLE checkpoints")
        trail.restart()
        forged = message.value.replace(b"head", b"final")
        trail.sent += [message._replace(value=value) for value in (forged, b"\xff") * 20]
        assert not rules(trail.append(*trail.events()))


def test_an_unreadable_entry_is_chained_by_its_digest_and_not_stored(trail):
    good = trail.events()[0]
    junk = [b"", b"\xffjane@example.com", b'{"record":[],\n"body":null}', good.replace(b'"salt"', b'"SALT"')]
    assert rules(trail.append(*junk, *trail.events())) == ["chain.unreadable"]
    report = trail.verify()
    assert (report.damage, report.records, report.unreadable, len(trail.rows())) == ([], 6, 4, 1)
    assert b"jane" not in b"".join(trail.export())


def test_records_with_absurd_fields_stop_nothing(trail):
    absurd = [-1, 2**63, 1.5, "x", [1, [None]], {"a": {}}, None, True, "\x00\n\t\\'"]
    names = [name for name in events.Record.__annotations__ if name != "body"]
    records = [
        {**events.new_record(kind, {}), name: value}
        for kind in ("call", "close", "model", "deep", "classified", "erasure")
        for name in names
        for value in absurd
    ]
    findings = ["x", [1], [{"fingerprints": ["zz", 5, "z" * 16, "0" * 40], "cls": 7}], {"fingerprints": 1}]
    trail.append(*map(events.encode, records), *(trail.events(findings=each)[1] for each in findings))
    assert trail.verify().damage == trail.verify_export().damage == []
    assert trail.rows()
    assert trail.store.query("SELECT * FROM events")
    assert trail.store.query("SELECT * FROM lineage")


EVENT = call_events(arguments='{"é": 1}'.encode())[0]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(EVENT)), st.integers(0, 3), st.binary(max_size=3))
def test_whatever_the_log_holds_is_chained_as_json_that_names_its_body(at, removed, inserted):
    record, body, fields = chain.parts(EVENT[:at] + inserted + EVENT[at + removed :])
    assert orjson.loads(record) == fields
    assert fields.get("body") == (chain.sha256(body.decode().encode()).hexdigest() if body else None)
