import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from infra.store import StoreUnavailable
from processors.stages.rules import Rules, groups, sequences
from schemas import events
from schemas.alerts import MAX_CALL_IDS, TOPICS, Alert, latest
from schemas.config import Config
from schemas.config.alerts import Alerts
from schemas.control import Control
from schemas.errors import CustomsError
from schemas.log import Entry, Topic
from tests.support.kafka import published_schema
from tests.support.stages import context
from tests.support.traffic import call_events, finding
from tests.support.trail import open_trail

HOUR = 3600 * 1_000_000


class Bench:
    def __init__(self, folder, store=None, **settings):
        shared = context(Config(data_dir=folder, alerts=settings), store)
        self.keys, self.state, self.sent = shared.keys, shared.control, []
        self.rules, self.sequences = Rules(shared), sequences.Sequences(shared)

    def process(self, entries):
        return [*self.rules.process(entries), *self.sequences.process(entries)]

    def feed(self, *calls):
        values = [value for call in calls for value in call]
        self.sent += self.process([Entry("log", n, value) for n, value in enumerate(values)])
        return self

    def alerts(self):
        self.sent += [*self.rules.finish(), *self.sequences.finish()]
        return list(latest(Entry("", 0, sent.value) for sent in self.sent if sent.topic in TOPICS).values())

    def summary(self):
        return [(alert.rule, alert.count) for alert in self.alerts()]

    def controls(self):
        ring = self.keys.ring("control")
        return [Control.decode(sent.value, ring) for sent in self.sent if sent.topic is Topic.CONTROL]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def blocked(rule="tool.denied", **fields):
    return call_events(decision="block", rule=rule, reason="Not allowed", **fields)[:1]


def alone(kind, **fields):
    return [events.encode(events.new_record(kind, fields))]


def returning(cls, decision="redact", value="v", **fields):
    return call_events(
        closing={"classes": [cls], "decision": decision}, findings=[finding(value, cls)], **fields
    )


def sending(value, **fields):
    record = json.loads(call_events(**fields)[0])["record"] | {"classes": ["email"]}
    return [events.encode(record, {"findings": [finding(value, action="pass")]})]


def labelled(label, **fields):
    return call_events(opening={"labels": label.split()}, **{"target": label} | fields)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (call_events(), []),
        (returning("email", "pass"), []),
        (returning("email"), [("finding.masked", "low")]),
        (returning("injection"), [("finding.injection", "high")]),
        (returning("secret", "pass"), [("finding.secret", "high")]),
        (blocked(), [("tool.denied", "medium")]),
        (blocked("arguments.secret", classes=["secret"]), [("arguments.secret", "high")]),
        (blocked("handle.foreign"), [("handle.foreign", "high")]),
        (blocked("a.rule.from.a.later.release"), [("a.rule.from.a.later.release", "medium")]),
        (call_events(closing={"decision": "block", "rule": "results.iban"}), [("results.iban", "medium")]),
        (alone("launch", decision="block", rule="launch.denied"), [("launch.denied", "high")]),
        (alone("launch", decision="pass"), []),
        (alone("deep", classes=["person"], rule="deep.missed"), [("deep.missed", "medium")]),
        (alone("deep", classes=["person"]), []),
        (alone("definition", rule="definition.pinned"), []),
        (alone("definition", rule="definition.poisoned"), [("definition.poisoned", "high")]),
    ],
)
def test_what_raises_an_alert(bench, call, expected):
    assert [(alert.rule, alert.severity) for alert in bench.feed(call).alerts()] == expected


def test_a_thousand_equal_events_are_one_alert_sent_at_once_and_then_counted(bench):
    calls = [blocked() for _ in range(1000)]
    assert [Alert.decode(sent.value).count for sent in bench.feed(*calls).sent] == [1]
    bench.feed(*calls[:100])  # sent again, from a spool
    (update,) = [*bench.rules.tick(), *bench.rules.tick(), *bench.rules.tick()]
    alert = Alert.decode(update.value)
    assert (alert.id, alert.count) == (Alert.decode(bench.sent[0].value).id, 1000)
    assert list(alert.call_ids) == [json.loads(call[0])["record"]["call"] for call in calls[:MAX_CALL_IDS]]


def test_a_group_that_never_rests_is_still_published(bench):
    bench.feed(blocked())
    updates = [sent for _ in range(groups.BUSY_TICKS) for sent in bench.feed(blocked()).rules.tick()]
    assert [Alert.decode(sent.value).count for sent in updates] == [groups.BUSY_TICKS + 1]


def test_a_replay_gives_the_same_ids(bench, tmp_path):
    calls = [
        blocked(),
        blocked(person="grace"),
        blocked(target="other"),
        blocked(time=events.now() + 2 * HOUR),
    ]
    ids = [alert.id for alert in bench.feed(*calls).alerts()]
    assert len(set(ids)) == 4 and ids == [alert.id for alert in Bench(tmp_path).feed(*calls).alerts()]


def test_anonymous_refusals_are_one_alert_whatever_they_name(bench):
    rows = [blocked("token.missing", person="", agent="", target=f"made-up-{n}") for n in range(5)]
    counted = alone("refusals", route="crm", rule="token.missing", decision="block", count=900)
    assert bench.feed(*rows, counted).summary() == [("token.missing", 905)]


def test_a_definition_is_one_alert_across_replicas_and_restarts(bench, tmp_path):
    def report(digest):
        return alone(
            "definition", rule="definition.changed", route="crm", target="t", detail={"digest": digest}
        )

    first, second = bench.feed(report("a"), report("a"), report("b")).alerts()
    assert len(bench.sent) == 2 and first.id != second.id
    assert [alert.id for alert in Bench(tmp_path).feed(report("a")).alerts()] == [first.id]


@pytest.mark.parametrize(
    ("calls", "raised"),
    [
        ([labelled("untrusted"), labelled("private"), labelled("outbound")], True),
        ([labelled("private", route="git"), labelled("untrusted"), labelled("outbound", route="mail")], True),
        ([labelled("private untrusted"), labelled("outbound", decision="block", rule="rate.exceeded")], True),
        *(
            ([labelled("private untrusted"), labelled("outbound", contained=True, **fields)], raised)
            for fields, raised in [
                ({}, False),
                ({"decision": "block", "rule": "approval.required"}, False),
                ({"decision": "block", "rule": "approval.denied"}, True),
            ]
        ),
        ([labelled("private untrusted outbound")], False),
        ([labelled("untrusted"), labelled("outbound"), labelled("private")], False),
        ([labelled("untrusted", person="grace"), labelled("private"), labelled("outbound")], False),
        ([labelled("untrusted", agent="other"), labelled("private"), labelled("outbound")], False),
        ([labelled("untrusted", decision="block"), labelled("private"), labelled("outbound")], False),
        (
            [labelled("untrusted", time=events.now() - 2 * HOUR), labelled("private"), labelled("outbound")],
            False,
        ),
    ],
)
def test_the_trifecta(bench, calls, raised):
    assert (("trifecta", 1) in bench.feed(*calls).summary()) is raised


@pytest.mark.parametrize(
    ("later", "raised"),
    [
        (sending("jane", route="mail"), True),
        (sending("jane"), False),
        (sending("john", route="mail"), False),
        (sending("jane", route="mail", person="grace"), False),
        (alone("findings", route="mail"), False),
    ],
)
def test_a_value_that_flows_between_servers(bench, later, raised):
    flows = bench.feed(returning("email", "pass", "jane"), later).alerts()
    assert [(each.rule, each.classes, len(each.call_ids)) for each in flows] == [
        ("flow", ("email",), 2)
    ] * raised


def test_calls_in_several_journals_are_judged_in_the_order_they_were_made(tmp_path):
    def alerts(*labels):
        """Another gateway worker took the outbound call. Either journal may be read first."""
        calls = {label: labelled(label, time=events.now() + n * 1000) for n, label in enumerate(labels)}
        journals = {"a": calls.pop("outbound"), "b": [value for call in calls.values() for value in call]}
        sent = []
        for names in ("ab", "ba"):
            entries = [Entry(name, n, value) for name in names for n, value in enumerate(journals[name])]
            sent += Bench(tmp_path).process(entries)
        return len(sent)

    assert alerts("untrusted", "private", "outbound") == 2
    assert alerts("untrusted", "outbound", "private") == 0


def test_a_sequence_may_span_a_restart_and_the_past_raises_nothing_again(tmp_path):
    def after_restart(offset):
        bench = Bench(tmp_path, trail.store)
        bench.sent += bench.process([Entry("a", n, v) for n, v in enumerate(trail.logs["a"])][offset:])
        return sorted(bench.summary())

    with open_trail(tmp_path) as trail:
        trail.append(*labelled("untrusted"), *labelled("outbound"), *labelled("private"))
        trail.append(*returning("email", value="jane"), *blocked())
        trail.append(*labelled("outbound"), *sending("jane", route="mail"))
        assert after_restart(9) == [("flow", 1), ("trifecta", 1)]
        # The store already holds the private reading that followed the first outbound call.
        assert ("trifecta", 1) in after_restart(2)


def test_while_the_store_is_away_or_behind_a_sequence_waits_and_other_alerts_flow(tmp_path, monkeypatch):
    def away(*_):
        raise StoreUnavailable("it is away")

    monkeypatch.setattr("processors.stages.ledger.STORED_PAUSES", (0,))
    with open_trail(tmp_path) as trail:
        bench = Bench(tmp_path, trail.store)
        entries = [Entry("a", 2, blocked()[0]), Entry("a", 3, labelled("outbound")[0])]
        assert [Alert.decode(sent.value).rule for sent in bench.rules.process(entries)] == ["tool.denied"]
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(trail.store, "value", away)
            bench.sequences.process(entries)
        with pytest.raises(CustomsError, match="not yet stored"):
            bench.sequences.process(entries)
        trail.append(*labelled("untrusted private"))
        assert [Alert.decode(sent.value).rule for sent in bench.sequences.process(entries)] == ["trifecta"]


def test_responses_are_off_by_default(bench):
    assert bench.feed(returning("injection")).controls() == []


def test_a_response_acts_once_and_a_replay_does_not_undo_an_operator(tmp_path):
    responses = [{"rules": ["Tool.*"], "action": "Suspend", "after": 3}]
    bench, calls = Bench(tmp_path, responses=responses), [blocked() for _ in range(6)]
    assert bench.feed(*calls[:2]).controls() == []
    (imposed,) = bench.feed(*calls[2:]).controls()
    assert (imposed.subject, imposed.data["active"]) == (("suspension", "support-bot"), True)
    (action,) = [json.loads(sent.value)["record"] for sent in bench.sent if sent.topic is Topic.EVENTS]
    assert (action["rule"], action["agent"]) == ("action.suspend", "support-bot")

    restarted = Bench(tmp_path, responses=responses)
    restarted.state[imposed.subject] = Control.decision(*imposed.subject, active=False)
    assert restarted.feed(*calls).controls() == []
    assert len(restarted.feed(blocked()).controls()) == 1


def test_only_a_tool_is_quarantined(tmp_path):
    bench = Bench(tmp_path, responses=[{"rules": "finding.injection", "action": "quarantine"}])
    bench.feed(returning("injection", method="resources/read", target="crm://page"), returning("injection"))
    assert [control.subject for control in bench.controls()] == [("quarantine", "crm", "get_customer")]


def test_a_response_to_no_rule_is_a_mistake():
    with pytest.raises(ValidationError, match="matches no alert rule"):
        Alerts.model_validate({"responses": [{"rules": "injection", "action": "suspend"}]})


def test_an_alert_fits_the_published_schema_and_reads_back(bench):
    bench.feed(blocked(), blocked()).alerts()
    schema = published_schema("alert", closed=True)
    for sent, type_uid in zip(bench.sent, (200401, 200402), strict=True):
        schema.validate(value := json.loads(sent.value))
        assert value["type_uid"] == type_uid and Alert.decode(sent.value).outgoing() == sent


JSON = st.recursive(
    st.none() | st.integers(-5, 5) | st.text(max_size=3), lambda inner: st.lists(inner, max_size=2)
)
FIELDS = st.sampled_from(
    ["kind", "time", "rule", "classes", "labels", "person", "target", "n", "count", "detail"]
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(FIELDS, JSON, max_size=2), st.binary(max_size=20))
def test_a_damaged_event_does_not_hide_the_next(tmp_path_factory, damage, noise):
    record = json.loads(blocked("rate.exceeded")[0])["record"] | damage
    bench = Bench(tmp_path_factory.getbasetemp()).feed([noise, events.encode(record)], blocked())
    assert ("tool.denied", 1) in bench.summary()


def test_a_caller_cannot_choose_how_many_alerts_it_makes(bench):
    made_up = [blocked(target=f"made-up-{n}") for n in range(3000)]
    bench.feed(*made_up, blocked(target="made-up-0"), blocked(person="grace"), *made_up[:100])
    counts = [(alert.person, alert.target, alert.count) for alert in bench.alerts()]
    named = [("ada", f"made-up-{n}", 2 if n == 0 else 1) for n in range(5)]
    assert counts == [*named, ("ada", "", 2995), ("grace", "get_customer", 1)]


def test_a_response_is_not_held_off_by_a_decision_from_a_clock_that_ran_ahead(tmp_path):
    bench = Bench(tmp_path, responses=[{"rules": "tool.*", "action": "suspend"}])
    bench.state.put(resumed := Control(("suspension", "support-bot"), events.now() + HOUR, {"active": False}))
    (imposed,) = bench.feed(blocked()).controls()
    assert imposed.version > resumed.version
