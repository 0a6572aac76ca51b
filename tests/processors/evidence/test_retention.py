"""Expiry and erasure remove what they should, for good, and leave the rest verifiable."""

import pytest

from infra.store import QueryFailed
from processors.evidence.retention import LOOK_SECONDS, NOTICE_US
from processors.stages.ledger import CLEANING_RETRY_US
from schemas import events
from schemas.alerts import Alert
from schemas.chain import DAY_US, Signer
from schemas.config.store import Evidence
from schemas.control import Control
from schemas.errors import ConfigError
from schemas.log import Topic
from tests.support.traffic import finding
from tests.support.trail import open_trail

CUTS = "records WHERE kind = 'expiry' AND NOT JSONHas(record, 'rule')"


@pytest.fixture
def expiring(tmp_path):
    with open_trail(tmp_path, "evidence: {retention_days: 200}") as trail:
        yield trail


def count(trail, table):
    return trail.store.value(f"SELECT count() FROM {table} FINAL")


def an_hour_passes(trail):
    trail.behind -= LOOK_SECONDS * 1_000_000
    trail.tick()


def notices(trail):
    alerts = [Alert.decode(each.value) for each in trail.sent if each.topic is Topic.PIPELINE_ALERTS]
    return [alert.severity for alert in alerts if alert.rule == "expiry.announced"]


def test_a_period_under_six_months_is_refused_with_the_reason(tmp_path):
    with (
        pytest.raises(ConfigError, match=r"retention_days: must be at least 184.*six months"),
        open_trail(tmp_path, "evidence: {retention_days: 183}"),
    ):
        pass


def test_nothing_expires_by_default(trail):
    trail.behind = 4000 * DAY_US
    trail.calls(1)
    trail.behind = 0
    trail.tick()
    trail.tick()
    assert len(trail.rows()) == 1


def test_expiry_cuts_the_oldest_part_and_is_recorded(expiring):
    trail = expiring
    trail.behind = 201 * DAY_US
    trail.calls(2, "old", findings=[finding("jane@example.com")])
    trail.calls(1, "old", source="b")
    opening, closing = trail.events("across")
    trail.append(opening)
    trail.behind = 199 * DAY_US
    trail.append(closing)
    trail.calls(1, "young")
    trail.behind = NOTICE_US
    trail.tick()
    assert notices(trail) == ["high"]
    trail.behind = 0
    trail.tick()
    assert trail.store.value(f"SELECT count() FROM {CUTS}") == 2
    assert len(trail.rows()) == 5  # recorded before anything goes
    trail.restart()  # interrupted here, it starts again
    trail.tick()
    an_hour_passes(trail)
    trail.tick()

    across, young = trail.rows()
    assert (across["person"], young["person"]) == ("across", "young")
    assert across["prev_hash"] != "0" * 64
    assert (count(trail, "bodies"), count(trail, "fingerprints")) == (3, 0)
    assert trail.store.value(f"SELECT uniqExact(call_id) FROM {CUTS}") == 2
    for report in (trail.verify(), trail.verify_export()):
        assert (report.damage, len(report.ends)) == ([], 2)
        assert [note.split(":")[0] for note in report.notes] == ["expired", "expired"]
    assert trail.verify_export(person="across").records == 1

    trail.restart()
    trail.calls(1, source="b")  # a chain that expired whole goes on from its anchor
    report = trail.verify()
    assert (report.damage, len(report.ends)) == ([], 2)
    trail.store.command("ALTER TABLE records DELETE WHERE person = 'across'")
    assert [(each.kind, each.seq) for each in trail.verify().damage] == [("deleted record", 5)]


def test_an_old_checkpoint_is_no_anchor_unless_expiry_made_it_one(trail):
    trail.behind = 300 * DAY_US
    trail.calls(1)
    trail.behind = 0
    trail.calls(1)
    trail.store.command("ALTER TABLE records DELETE WHERE seq < 2")
    assert [each.kind for each in trail.verify().damage] == ["false expiry"]


def test_an_erasure_stands_against_replays_and_late_drains(trail):
    late = trail.events("ada")
    trail.calls(2, "ada", findings=[finding("jane@example.com")])
    trail.calls(1, "bob", findings=[finding("joe@example.com")])
    trail.erase(person="ada")
    assert (count(trail, "bodies"), count(trail, "fingerprints")) == (2, 1)
    trail.controls.clear()  # the store remembers it too
    trail.restart()
    trail.deliver(0)
    trail.append(*late)
    assert (count(trail, "bodies"), count(trail, "fingerprints")) == (2, 1)
    trail.behind = -2000
    trail.calls(1, "ada")  # what she does afterwards is recorded in full
    for report in (trail.verify(), trail.verify_export()):
        assert (report.damage, report.erased, report.bodies) == ([], 6, 4)
    assert b'"ada' not in b"".join(trail.export(person="bob"))


def test_an_erasure_by_call_covers_that_call_alone(trail):
    trail.calls(2)
    trail.erase(calls=[trail.rows()[0]["call_id"]])
    assert (trail.verify().erased, count(trail, "bodies")) == (2, 2)
    trail.store.command("ALTER TABLE bodies DELETE WHERE seq = 3")
    assert [(each.kind, each.seq) for each in trail.verify().damage] == [("removed body", 3)]


def test_only_a_signed_erasure_event_erases(trail):
    trail.calls(1)
    for signer, left in ((Signer(bytes(32)), 2), (trail.signer, 0)):
        detail = {"signed": signer.sign("erasure", time=trail.now(), person="ada")}
        trail.append(events.encode(events.new_record("erasure", {"detail": detail})))
        trail.tick()
        assert count(trail, "bodies") == left


def test_a_deletion_that_fails_raises_an_alert_and_is_tried_again(trail, monkeypatch):
    def refuse(*_):
        raise QueryFailed("not enough privileges")

    trail.calls(1)
    signed = trail.signer.sign("erasure", time=trail.now(), person="ada")
    trail.controls.put(Control.decision("erasure", trail.new_id(), signed=signed))
    with monkeypatch.context() as patch:
        patch.setattr(trail.store, "command", refuse)
        assert [b"store.cleaning" in message.value for message in trail.ledger.tick()] == [True]
        assert trail.ledger.tick() == []
    trail.behind = -CLEANING_RETRY_US
    trail.tick()
    assert count(trail, "bodies") == 0


def test_a_new_retention_period_needs_no_restart(trail):
    trail.behind = 300 * DAY_US
    trail.calls(1)
    trail.behind = 0
    trail.tick()
    trail.ledger.context.config = trail.config.model_copy(update={"evidence": Evidence(retention_days=200)})
    trail.tick()
    assert notices(trail) == ["high"]


def test_nothing_goes_until_its_notice_is_a_week_old(expiring):
    trail = expiring
    for age in (300, 195):
        trail.behind = age * DAY_US
        trail.calls(1)
    kept = []
    for day in range(10):
        trail.behind = -day * (DAY_US + 1_000_000)
        trail.tick()
        trail.tick()
        kept.append(len(trail.rows()))
    assert kept == [2] * 7 + [0] * 3
    assert notices(trail)[:3] == ["high", "informational", "informational"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_clock_that_jumps_ahead_deletes_nothing(expiring, restart):
    trail = expiring
    trail.calls(2)
    trail.tick()
    for days in (365, 375, 730, 0):
        trail.wrong_by = days * DAY_US
        if restart:
            trail.restart()
        trail.tick()
        trail.tick() if restart else an_hour_passes(trail)
        trail.tick()
    an_hour_passes(trail)
    trail.tick()
    assert len(trail.rows()) == 2 and notices(trail)[0] == "high" and trail.verify().damage == []


def test_a_clock_that_was_once_behind_takes_no_younger_record_with_it(expiring):
    trail = expiring
    for wrong_by in (0, -365 * DAY_US, 0):
        trail.wrong_by = wrong_by
        trail.calls(1)
    for day in range(0, 20, 4):
        trail.behind = -day * DAY_US
        trail.tick()
        trail.tick()
    assert len(trail.rows()) == 3
