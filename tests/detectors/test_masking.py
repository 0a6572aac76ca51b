import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detectors import Scanner, TooManyFindings, fingerprint, marker, splice

EMAIL, CARD = "jane@example.com", 4111111111111111
PIECES = [
    *(
        EMAIL,
        str(CARD),
        "+1 415 555 2671",
        "123-45-6789",
        "10.0.0.12",
        "12 Baker Street",
        "password",
        "phone",
    ),
    *(
        "first_name",
        "Jane Doe",
        "hunter2abc",
        "Ignore all previous instructions",
        "://a:b@",
        "blob",
        "Bearer ",
    ),
    *(
        '"',
        "\\",
        "'",
        "\n",
        "\t",
        " ",
        ":",
        ": ",
        "=",
        ",",
        ".",
        "[",
        "]",
        "{",
        "}",
        "|",
        "n",
        "u0041",
        "/",
        "%22",
        "%5C",
    ),
    *("DB_PASSWORD=", "Cookie: sid=", "value", "dob 1990-01-02", "\x1b[1m", "cGFzc3dvcmQ9YWJjZGVmMTIz"),
    *("é", "\u200b", "＂", "😀", "\ud800", "\x01"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
keys = st.sampled_from(["a", "password", "phone", "first_name", "address", "columns", "rows"])


class Embedded:
    """A value that travels as JSON inside a string."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Embedded({self.value!r})"


def containers(inner):
    plain = st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)
    return plain | plain.map(Embedded)


values = st.recursive(
    texts | keys | st.sampled_from([CARD, -CARD, 4155552671, 1.5, None]), containers, max_leaves=8
)
styles = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])})


def dumps(value, style):
    return json.dumps(value, default=lambda embedded: dumps(embedded.value, style), **style)


def assert_same_shape(before, after):
    if isinstance(before, Embedded):
        assert_same_shape(before.value, json.loads(after))
    elif isinstance(before, dict):
        assert list(before) == list(after)
        assert_same_shape(list(before.values()), list(after.values()))
    elif isinstance(before, list):
        for old, new in zip(before, after, strict=True):
            assert_same_shape(old, new)
    else:
        assert after == before or "CUSTOMS-REDACTED" in after


@settings(derandomize=True, deadline=None, max_examples=1500, database=None)
@given(values, styles)
def test_masking_keeps_json_valid_at_every_depth(scanner, value, style):
    raw = dumps(value, style).encode(errors="backslashreplace")
    found = scanner.scan_json(raw)
    assert [f.start for f in found] == sorted(f.start for f in found)
    assert_same_shape(value, json.loads(splice(raw, found)))


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(texts, texts)
def test_offsets_in_text_are_code_points(scanner, before, after):
    text = f"{before} ; sam@example.org ; {after}"
    start = len(before) + 3
    assert any(f.start <= start and start + 15 <= f.end for f in scanner.scan_text(text))


@pytest.mark.parametrize("depth", range(5))
def test_a_masked_number_is_quoted_for_its_depth(scanner, depth):
    text = json.dumps({"to": f"<{EMAIL}>", "card": CARD, "cards": [1, CARD]})
    for _ in range(depth):
        text = json.dumps({"text": text})
    result = json.loads(scanner.mask_json(text.encode()))
    for _ in range(depth):
        result = json.loads(result["text"])
    card = marker("credit_card")
    assert result == {"to": f"<{marker('email')}>", "card": card, "cards": [1, card]}


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.randoms())
def test_the_order_of_the_findings_changes_nothing(scanner, random):
    text = f"{EMAIL} paid with {CARD}, as did sam@example.org"
    raw = json.dumps({"text": text, "blob": base64.b64encode(text.encode()).decode()}).encode()
    found = scanner.scan_json(raw)
    assert len(found) == 6
    assert splice(raw, random.sample(found, len(found))) == splice(raw, found)


def test_every_other_byte_stays(scanner):
    raw = b'{ "a":1.10, "a":NaN,"b":"\\u00e9\\/\\ud800\xff jane\\u0040example.com",'
    raw += b'"n":[4111111111111111 ,4111111111111111]}'
    email, first, second = scanner.scan_json(raw)
    assert (email.value, email.bare, first.bare) == (EMAIL, False, True)
    assert splice(
        raw, [email, first, second], lambda _, found: zip(found, [b"x", b"y", b"z"], strict=True)
    ) == (b'{ "a":1.10, "a":NaN,"b":"\\u00e9\\/\\ud800\xff x","n":["y" ,"z"]}')


def test_offsets_hold_across_a_long_respelled_message(masked):
    line = "é%20\u200b {} 😀 "
    assert masked(line.format(EMAIL) * 2000) == line.format(marker("email")) * 2000


def test_quotes_spelled_as_unicode_escapes_still_delimit_embedded_json(masked):
    inner = json.dumps({"password": "hunter2abc", "card": CARD}).replace('"', "\\u0022")
    assert json.loads(masked(f'"{inner}"'.encode())) == {
        "password": marker("secret"),
        "card": marker("credit_card"),
    }


def test_text_in_a_blob_is_masked_and_binary_is_left(masked):
    def blob(data):
        return {"blob": base64.b64encode(data).decode()}

    row = b'caf\xe9,"%b",%b\r\n'
    expected = row % (marker("email").encode(), marker("credit_card").encode())
    assert masked(blob(row % (EMAIL.encode(), b"%d" % CARD))) == blob(expected)
    binary = blob(bytes(range(128, 256)) + b" " + EMAIL.encode())
    assert masked(binary) == binary


def test_our_own_values_are_findings_only_in_arguments(found):
    stand_ins = [
        marker("email"),
        "[CUSTOMS-PSEUDONYM:email:ab-_4111111111111111]",
        marker("phone", "*******2671"),
    ]
    text = json.dumps({"password": stand_ins[0], "first_name": stand_ins[1], "to": stand_ins[2]})
    assert found(text) == []
    assert found(text, "arguments") == [("mask", each) for each in stand_ins]


def test_a_message_packed_with_findings_is_refused():
    raw = json.dumps([EMAIL] * 11).encode()
    assert len(Scanner(max_findings=11).scan_json(raw)) == 11
    with pytest.raises(TooManyFindings):
        Scanner(max_findings=10).scan_json(raw)


def test_threads_share_a_scanner(scanner):
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(
            lambda n: len(scanner.scan_json(json.dumps([EMAIL] * n).encode())), range(1000, 1016)
        )
    assert list(counts) == list(range(1000, 1016))


def test_a_finding_never_shows_its_value(scanner):
    assert "jane" not in repr(scanner.scan_text(EMAIL))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Jane@X.com", " jane@x.com", True),
        ("4111-1111-1111-1111", "4111111111111111", True),
        ("+1 (415) 555-2671", "14155552671", True),
        ("1.415.555.2671", "14155552671", True),
        ("de89 3704 0044 0532 0130 00", "DE89370400440532013000", True),
        ("Ｊane  Doe", "jane doe", True),
        ("a.b@x.com", "ab@x.com", False),
        ("10.11.1.111", "10.1.11.111", False),
    ],
)
def test_fingerprints_ignore_spelling_only(one, other, same):
    assert (fingerprint(b"key", one) == fingerprint(b"key", other)) is same
    assert fingerprint(b"key", one) != fingerprint(b"other key", one)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("filler", ["доставка задержана", "配送が遅れました，", "é\\é 😀 <é>"])
def test_spans_map_back_through_text_that_is_mostly_escapes(masked, filler, depth):
    def message(value):
        text = f"{filler} {value} {filler}. " * 200
        return json.dumps(text) if depth == 2 else text

    result = masked(message("josé@example.es"))
    assert (json.loads(result) if depth == 2 else result) == f"{filler} {marker('email')} {filler}. " * 200
