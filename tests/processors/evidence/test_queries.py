"""A call's events become one row, and lineage finds the decision behind it."""

import itertools
from datetime import UTC, datetime, timedelta
from typing import get_args

from console.services import lineage, queries
from console.services.queries import Filter
from detectors import fingerprint, marker
from schemas import events
from tests.support.traffic import finding

START = datetime(2027, 1, 1, tzinfo=UTC)


def at(seconds):
    return queries.microseconds(START + timedelta(seconds=seconds))


def event(call, kind, n, body=None, payload=b"", **fields):
    record = {"v": 1, "call": call, "kind": kind, "n": n, "time": events.now(), "person": "ada", **fields}
    return events.encode(record, body, payload)


def test_a_calls_events_make_the_same_row_in_any_order_and_however_often_they_are_sent(trail):
    for order in itertools.permutations(range(3)):
        call = trail.new_id()
        opening, closing = trail.events(
            call=call,
            opening={"classes": ["ip_address"]},
            closing={"decision": "modify", "reason": "weaker", "classes": ["phone"]},
        )
        strongest = {"decision": "redact", "step": "results", "rule": "results.masked", "reason": "a\tb\nc"}
        three = [opening, event(call, "message", 2, classes=["email", "phone"], **strongest), closing]
        trail.append(three[order[0]], three[order[1]])
        trail.append(three[order[2]], three[order[0]])
    rows = trail.rows()
    assert len(rows) == 6
    links = {row["seq"]: row for row in trail.store.query("SELECT * FROM events")}
    for row in rows:
        assert {name: row[name] for name in strongest} == strongest
        assert (row["argument_classes"], row["result_classes"]) == (["ip_address"], ["email", "phone"])
        assert (row["outcome"], row["status"]) == ("ok", 200)
        first = links[row["seq"]]
        assert (first["kind"], first["call_id"], first["hash"]) == ("call", row["call_id"], row["hash"])
        assert row["prev_hash"] == (links[row["seq"] - 1]["hash"] if row["seq"] else "0" * 64)
    assert trail.verify().damage == []


def test_only_calls_are_rows_and_one_that_never_closed_is_unknown(trail):
    others = ("deep", "classified", "refusals", "model", "upstream", "policy", "action", "launch", "findings")
    trail.append(trail.events()[0], *(event(trail.new_id(), kind, 0) for kind in others))
    assert [row["outcome"] for row in trail.rows()] == ["unknown"]


def test_filters_limits_and_pages_agree(trail, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_CALLS", 4)
    person = "o'brien\\\n{x:String} é"
    made = [trail.events(person if n % 2 else "", time=at(n // 3), target=str(n)) for n in range(14)]
    trail.append(*itertools.chain(*reversed(made)))

    def targets(rows):
        return [int(row["target"]) for row in rows]

    assert targets(trail.rows()) == list(range(14))
    assert targets(trail.rows(person=person)) == list(range(1, 14, 2))
    assert targets(trail.rows(person="")) == list(range(0, 14, 2))
    assert targets(trail.rows(since=START + timedelta(seconds=1), until=START + timedelta(seconds=2))) == [
        *range(3, 9)
    ]
    assert trail.rows(decision="block") == trail.rows(cls="email") == []
    for limit in (0, 1, 4, 99):
        assert targets(queries.calls(trail.store, Filter(), limit)) == list(range(14))[max(0, 14 - limit) :]
    seen, before = [], None
    while page := queries.page(trail.store, Filter(), 4, before):
        seen, before = seen + targets(page), (page[-1]["time"], page[-1]["call_id"])
    assert seen == list(range(13, -1, -1))
    assert queries.call(trail.store, "nothing") is None


def test_deep_findings_tag_the_call_and_are_masked_where_it_is_shown(trail):
    call = trail.new_id()
    trail.append(*trail.events(call=call, result='{"text": "é Jane Doe of Leeds"}'.encode()))

    def after(*values):
        trail.append(*values)
        return queries.call(trail.store, call)

    assert queries.call(trail.store, call)["classified"] == "pending"
    assert (
        after(event(trail.new_id(), "classified", 0, source="b", first=0, last=9))["classified"] == "pending"
    )
    assert (
        after(event(trail.new_id(), "classified", 0, source="a", first=0, last=0))["classified"] == "partial"
    )
    found = [{"cls": "person", "spans": [[12, 20], [12, 16]]}, {"cls": "location", "spans": [[24, 29]]}]
    row = after(
        event(call, "deep", 1, {"findings": found}, classes=["person", "location"], decision="block"),
        event(trail.new_id(), "classified", 0, source="a", first=1, last=3),
    )
    assert (row["classified"], row["deep_classes"], row["decision"]) == (
        "full",
        ["location", "person"],
        "pass",
    )
    shown = {each["kind"]: each["payload"] for each in queries.call_events(trail.store, call)}
    assert shown["close"] == f'{{"text": "é {marker("person")} of {marker("location")}"}}'
    assert after(event(call, "deep", 0, cut=True))["classified"] == "partial"


def test_a_payload_that_the_deep_tier_has_not_read_is_scanned_before_it_is_shown(trail):
    call, said = trail.new_id(), '{"text": "Hello, my name is %s and I want a refund."}'
    trail.append(*trail.events(call=call, result=(said % "Maria Lind").encode()))
    assert queries.call_events(trail.store, call)[1]["payload"] == said % marker("person")
    shortened = [(each["payload"], each["shortened"]) for each in queries.call_events(trail.store, call, 33)]
    assert shortened == [("{}", False), ((said % marker("person"))[:31], True)]


def test_each_call_is_joined_to_the_decision_that_emitted_it(trail):
    def span(second, name, trace, span_id, parent="", operation="chat", **who):
        fields = {"agent": "support-bot", "method": operation, "target": name, "time": at(second), **who}
        return event(trail.new_id(), "model", 0, trace_id=trace, span_id=span_id, parent_id=parent, **fields)

    def call(second, name, trace="", span_id=""):
        return trail.events(time=at(second), target=name, trace_id=trace, span_id=span_id)

    trail.append(
        *call(0, "before any"),
        span(1, "m1", "t1", "s1"),
        span(2, "tool", "t1", "s2", "s1", "execute_tool"),
        span(3, "agent", "t2", "root", "", "invoke_agent"),
        span(4, "m2", "t2", "s3", "root"),
        span(5, "tool", "t2", "s4", "root", "execute_tool"),
        span(6, "m3", "t2", "s5", "root"),
        span(7, "someone else's", "t3", "s6", person="eve"),
        span(7, "another agent's", "t3", "s6", agent="other"),
        *call(10, "names the span", "t1", "s1"),
        *call(11, "child", "t1", "s2"),
        *call(12, "sibling", "t2", "s4"),
        *call(13, "unreported span", "t1", "zz"),
        *call(14, "foreign span", "t3", "s6"),
        *call(15, "no context"),
        *call(9000, "hours later"),
    )
    rows = list(lineage.timeline(trail.store, Filter(person="ada")))
    assert [(row["target"], row["model"], row["link"], row["inferred"]) for row in rows] == [
        ("before any", "", "", False),
        ("names the span", "m1", "span", False),
        ("child", "m1", "parent", False),
        ("sibling", "m2", "sibling", False),
        ("unreported span", "m1", "trace", True),
        ("foreign span", "m3", "time", True),
        ("no context", "m3", "time", True),
        ("hours later", "", "", False),
    ]
    assert (
        next(lineage.timeline(trail.store, Filter(START + timedelta(seconds=10), person="ada")))["model"]
        == "m1"
    )


def test_a_value_is_followed_between_tools_under_every_key(trail):
    def found(key, value="jane@example.com"):
        return [finding(value, action="pass", fingerprint=fingerprint(key, value))]

    old, new, sending = b"o" * 32, b"n" * 32, trail.new_id()
    trail.append(
        *trail.events(time=at(0), target="get_customer", findings=found(old)),
        *trail.events(time=at(1), target="unrelated", findings=found(old, "joe@example.com")),
        *trail.events(time=at(2), target="send_mail", call=sending),
        event(sending, "findings", 1, {"findings": found(new)}, step="arguments"),
    )
    rows = lineage.sightings(trail.store, lineage.fingerprints_of([new, old], "Jane@Example.com"), Filter())
    assert [(row["target"], row["direction"], row["from_target"]) for row in rows] == [
        ("get_customer", "returned", ""),
        ("send_mail", "sent", "get_customer"),
    ]
    assert (
        lineage.sightings(
            trail.store, lineage.fingerprints_of([new, old], "jane@example.com"), Filter(person="bob")
        )
        == []
    )


def test_events_of_every_kind_that_were_sent_again_still_verify(trail):
    kinds = get_args(events.EventKind)
    sent = [event(trail.new_id(), kind, 0, source="a", first=0, last=3) for kind in kinds]
    trail.append(*sent, *sent)
    trail.append(*sent)
    assert trail.verify().damage == []


def test_the_walk_up_a_trace_ends_at_a_loop_and_says_when_siblings_overlap(trail):
    def span(second, name, span_id, parent, operation="chat", seconds=1):
        fields = {"agent": "support-bot", "method": operation, "target": name, "time": at(second)}
        ids = {"trace_id": "t", "span_id": span_id, "parent_id": parent, "duration_us": seconds * 10**6}
        return event(trail.new_id(), "model", 0, **fields, **ids)

    def call(name, span_id):
        return trail.events(time=at(50), target=name, trace_id="t", span_id=span_id)

    trail.append(
        span(1, "far above", "d0", ""),
        *(span(2, "", f"d{depth + 1}", f"d{depth}", "step") for depth in range(12)),
        *(span(3, "", one, other, "step") for one, other in ("xy", "yx")),
        span(4, "slow", "p1", "shared", seconds=9),
        span(5, "quick", "p2", "shared"),
        span(20, "", "p3", "shared", "mcp"),
        *call("deep", "d12"),
        *call("loop", "x"),
        *call("parallel", "p3"),
    )
    rows = lineage.timeline(trail.store, Filter(person="ada"))
    assert [(row["target"], row["model"], row["link"], row["inferred"]) for row in rows] == [
        ("deep", "far above", "parent", False),
        ("loop", "quick", "trace", True),
        ("parallel", "quick", "sibling", True),
    ]


def test_a_restored_stand_in_comes_from_the_call_that_gave_it(trail):
    def seen(second, target, action, sent=False):
        found = [finding("v", action=action)]
        if not sent:
            return trail.events(time=at(second), target=target, findings=found)
        call = trail.new_id()
        overflow = event(call, "findings", 1, {"findings": found}, step="arguments")
        return [*trail.events(time=at(second), target=target, call=call), overflow]

    trail.append(
        *seen(-2, "only a pseudonym", "pseudonymize"),
        *seen(-1, "typed from elsewhere", "block", sent=True),
        *seen(0, "in clear", "pass"),
        *seen(1, "as a pseudonym", "pseudonymize"),
        *seen(2, "typed", "pass", sent=True),
        *seen(3, "restored", "pseudonymize", sent=True),
    )
    rows = lineage.sightings(trail.store, finding("v")["fingerprints"], Filter())
    assert [row["from_target"] for row in rows] == ["", "", "", "", "in clear", "as a pseudonym"]
