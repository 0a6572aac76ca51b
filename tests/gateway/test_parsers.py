"""Properties of the framer, the JSON editor, the header codec and the globs."""

import contextlib
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.identity.principal import Principal
from gateway.policy.grants import RoutePolicy
from gateway.protocol import jsontext, mirrors, sse
from gateway.refusal import Refusal
from schemas.config import Config
from schemas.globs import Globs, overlap

quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**25), 10**25) | st.text('a"\\é{}[],: \n😀', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text('k"\\é', max_size=3), inner, max_size=4)
    ),
    max_leaves=12,
)
styles = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])})
fragments = st.sampled_from(
    [
        b"data: a",
        b"data:",
        b"data",
        b"id: 1",
        b": c",
        b"event: e",
        b" ",
        b"\xe2\x80\xa8",
        b"\n",
        b"\r",
        b"\r\n",
    ]
)


def as_the_standard_says(stream):
    events, data = [], []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        if not line:
            events.append(b"\n".join(data))
            data = []
        elif line.partition(b":")[0] == b"data":
            data.append(line.partition(b":")[2].removeprefix(b" "))
    return events


@quick
@given(st.booleans(), st.lists(fragments, max_size=30), st.lists(st.integers(0, 100), max_size=6))
def test_the_framer_gives_the_same_events_wherever_the_chunks_divide(bom, parts, cuts):
    stream, framer = b"\xef\xbb\xbf" * bom + b"".join(parts), sse.Framer(1000)
    bounds = [0, *sorted(cuts), None]
    events = [event for start, end in itertools.pairwise(bounds) for event in framer.feed(stream[start:end])]
    assert [event.data for event in events] == as_the_standard_says(stream)
    assert as_the_standard_says(b"".join(event.raw for event in events)) == as_the_standard_says(stream)


@quick
@given(values, values, values, styles)
def test_an_edit_changes_nothing_but_its_value(before, old, after, style):
    def text(middle):
        return json.dumps({"é": before, "b": [after, {"c": middle}], "c": after}, **style).encode()

    assert jsontext.replace(text(old), {("b", 1, "c"): b'"new"'}) == text("new")
    assert json.loads(jsontext.replace(text(old), {("b", 1, "d"): b"1"}))["b"][1] == {"c": old, "d": 1}
    assert list(map(json.loads, jsontext.items(json.dumps([before, old], **style).encode()))) == [before, old]


@quick
@given(st.lists(st.tuples(st.text('k"\\', max_size=2), values), max_size=4), styles)
def test_a_duplicate_key_is_refused_and_nothing_else_is(pairs, style):
    raw = "[{%s}]" % ",".join(f"{json.dumps(key)}:{json.dumps(value, **style)}" for key, value in pairs)  # noqa: UP031
    with pytest.raises(jsontext.DuplicateKey) if len(dict(pairs)) < len(pairs) else contextlib.nullcontext():
        jsontext.parse_strictly(raw.encode(), 128)


def test_quotes_spelled_as_escapes_do_not_hide_a_duplicate_key():
    with pytest.raises(jsontext.DuplicateKey):
        jsontext.parse_strictly(rb'{"k":1,"k":"\u0022\u0022"}', 128)


@pytest.mark.parametrize("limit", [3, 128, 250])
def test_the_depth_limit_is_exact(limit):
    def nested(depth):
        return b"[[]," + b"[" * (depth - 1) + b"1" + b"]" * depth

    jsontext.parse_strictly(nested(limit), limit)
    with pytest.raises(jsontext.TooDeep):
        jsontext.parse_strictly(nested(limit + 1), limit)


@quick
@given(st.text() | st.text().map("=?base64?{}?=".format))
def test_any_text_survives_a_header_and_any_header_is_decoded_or_refused(text):
    encoded = mirrors.encode(text)
    assert mirrors.decode("h", encoded) == text and re.fullmatch(r"[\x20-\x7e\t]*", encoded)
    with contextlib.suppress(Refusal):
        mirrors.decode("h", text)


@pytest.mark.parametrize(
    ("header", "argument", "equal"),
    [
        ("42.0", 42, True),
        ("42", 42.0, True),
        ("true", True, True),
        ("1", True, False),
        ("42.0", "42", False),
        ("4e1", 40, False),
    ],
)
def test_mirrored_numbers_are_compared_as_numbers(header, argument, equal):
    assert (mirrors.first_unequal({"h": ("a",)}, {"h": header}, {"a": argument}) is None) == equal


@quick
@given(st.text("ab*?", max_size=4), st.text("ab*?", max_size=4), st.text("ab", max_size=5))
def test_globs_that_share_a_name_overlap(first, second, name):
    assert overlap(first, name) == (name in Globs.of([first]))
    assert overlap(first, second) or not (name in Globs.of([first]) and name in Globs.of([second]))


@pytest.mark.parametrize(
    ("uri", "allowed"),
    [
        ("crm://docs/a/b c%20d", True),
        ("crm://docs/a..b", True),
        ("crm://docs/a?x=1#top", True),
        ("file:///notes/a.md", True),
        ("crm://search?q=x", True),
        ("crm://docs/../hr", False),
        ("crm://docs/a/..", False),
        ("crm://docs/..%2fhr", False),
        ("crm://docs/%252e%252e/hr", False),
        ("crm://docs/..\\hr", False),
        ("crm://docs/..;/hr", False),
        ("crm://docs/.\t./hr", False),
        ("crm://docs/．．/hr", False),
        ("crm://docsx/a", False),
        ("file:///notes/key.pem#.md", False),
        ("file:///notes/key.pem?.md", False),
        ("file:///notes/key.pem%00.md", False),
    ],
)
def test_resource_globs_hold_against_other_spellings(uri, allowed):
    agents = {"a": {"resources": ["crm://docs/*", "file:///notes/*.md", "crm://search?q=*"]}}
    config = Config.model_validate({"routes": {"r": {"upstream": "http://127.0.0.1/mcp", "agents": agents}}})
    assert bool(RoutePolicy(config, "r").agent(Principal("", "", "a")).find("resource", uri)) == allowed


def test_actions_merge_tool_over_agent_over_defaults_and_class_over_group():
    agent = {
        "arguments": {"email": "pass", "pii": "redact"},
        "tools": {"*": {}, "get_*": {"arguments": {"pii": "block"}}},
    }
    config = Config.model_validate(
        {"routes": {"r": {"upstream": "http://127.0.0.1/mcp", "agents": {"a": agent}}}}
    )

    def actions(tool):
        clearance = RoutePolicy(config, "r").agent(Principal("", "", "a")).find("tool", tool).arguments
        return [clearance.ruling(cls).action for cls in ("email", "phone", "secret", "ip_address")]

    assert actions("put_x") == ["pass", "redact", "block", "pass"]
    assert actions("get_x") == ["block", "block", "block", "pass"]


@pytest.mark.parametrize(
    "raw",
    [
        b'{"id": 1, "result": {"content": [{"text": "a"}], "structuredContent": {"a": [1]}, "taskId": "t"}}',
        b'{"id": 1, "result": {"a": 1}, "result": {"isError": true, "isError": false}}',
        b'{"id": 1, "result": {"structuredContent": NaN, "text": "\\ud800 \xff"}}',
        b'{"id": "\xff", "result": {"\\u0061": "\xff"}}',
        b'{"id": 1, "result": null}',
        b'{"method": "m", "params": {"data": [1e400]}}',
        b'[{"id": 1, "error": {"code": 1}}]',
    ],
)
def test_an_outline_is_the_reply_but_for_its_output(raw):
    outline, whole = jsontext.parse_outline(raw), jsontext.parse_tolerantly(raw)
    for reply in (outline, whole):
        if jsontext.get(reply, "result", "structuredContent") is not None:
            reply["result"]["structuredContent"] = "present"
    for block in jsontext.get(outline, "result", "content") or ():
        block["text"] = json.loads(bytes(block["text"]))
    assert outline == whole


def test_an_outline_checks_the_output_that_it_skips():
    with pytest.raises(ValueError, match="Expecting"):
        jsontext.parse_outline(b'{"id": 1, "result": {"structuredContent": {"a": [1 2]}}}')


@pytest.mark.parametrize("first", [b"[1]", b"[1,2]", b"1", b"12", b'{"a":[]}', b'"x"', b"NaN"])
@pytest.mark.parametrize("second", [b"[1]", b"1", b'{"a":[2]}', b'"x"'])
def test_a_repeated_key_is_located_each_time(first, second):
    raw = b' {"r": {"k": %b, "k" :%b}, "r":{"k":0}} ' % (first, second)
    assert [raw[start:end] for _, (start, end) in jsontext.locate(raw, [("r", "k")])] == [first, second, b"0"]
    raw = b'{"r": {"k": %b, "k" :%b}}' % (first, second)
    assert [raw[start:end] for _, (start, end) in jsontext.locate(raw, [("r", "k")])] == [first, second]
