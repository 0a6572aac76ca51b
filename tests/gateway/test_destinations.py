"""Reads destinations as the receiving tool would."""

from email.utils import getaddresses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from gateway.approvals.destinations import Listed, of_call, of_request

LISTED = Listed(["*@example.com", "https://*.example.com/*", "https://git.test/acme/*", "#team-*"])


def is_listed(arguments, schema=None):
    return all(it in LISTED for it in of_call(arguments, ["to", "message.url"], schema))


@pytest.mark.parametrize(
    "to",
    [
        "Ana@EXAMPLE.com",
        ["a@example.com", "b@example.com; c@example.com,"],
        '"Lind, Maria" <m@example.com>, Bob Ö <b@example.com>',
        {"emailAddress": {"name": "Bob", "address": "b@example.com"}},
        "HTTPS://Docs.Example.com:443/a?b=c#d",
        "https://someone@a.b.example.com",
        "https://git.test/acme/app",
        "#Team-Red",
    ],
)
def test_other_spellings_of_a_listed_destination_are_known(to):
    assert is_listed({"to": to, "cc": "", "bcc": None, "body": "Read notes.txt, e.g. with a@other.org."})


@pytest.mark.parametrize(
    "to",
    [
        *("a@example.com, e@evil.test", "a@example.com e@evil.test", "a@example.com\r\nBcc: e@evil.test"),
        *('"a@example.com" <e@evil.test>', "e@evil.test <a@example.com>", "e@evil.test (a@example.com)"),
        *("e%evil.test@example.com", '"e@evil.test"@example.com', "e@evil.test@example.com"),
        *("a@example.com.evil.test", "a@evilexample.com", "a@exаmple.com", "a@example.com\u200b"),
        *(
            "https://a.example.com@evil.test/",
            "https://evil.test\\@a.example.com/",
            "https://evil.test/.example.com/",
        ),
        *(
            "https://evil.test#.example.com/",
            "https://evil.test?.example.com/",
            "https://a.example.com.evil.test/",
        ),
        *(
            "http://a.example.com/",
            "https://a.example.com:8443/",
            "https://a.example.com/go?to=https://evil.test",
        ),
        *(
            "https://git.test/acme/../evil",
            "https://git.test/acme/%2e%2e/evil",
            "#team-a #other",
            "#team-a@evil.test",
        ),
        *(
            True,
            1.5,
            "",
            [],
            {"name": "e@evil.test", "address": "a@example.com"},
            {"e@evil.test": "a@example.com"},
        ),
    ],
)
def test_what_leads_elsewhere_or_cannot_be_read_is_unknown(to):
    assert not is_listed({"to": to})


@pytest.mark.parametrize(
    "more",
    [
        {"BCC": "e@evil.test"},
        {"message": [{"url": "https://evil.test"}]},
        *(
            {"body": text}
            for text in ("![](https://evil.test/?d=1)", "go to www.evil.test.", '<img src="//evil.test/a">')
        ),
        *(
            {"body": text}
            for text in ("evil.com/a", "https&#58;//evil.test", "https://a.example.com)@evil.test")
        ),
        {"message": {"bcc": "e@evil.test"}},
        *({"body": text} for text in ("see evil.de/d-1", "evil.top?d=1", "203.0.113.9/?d=1")),
        {"body": '<img src="https://a.example.com @evil.test/?d=1">'},
        {"body": "<img SRC = 'https://a.example.com\n.evil.test/'>"},
        {"body": "<a href='https://a.example.com\"@evil.test/'>"},
        {"body": '<img src=https://a.example.com"@evil.test/>'},
        {"body": '<img src="\\\\evil.test/">'},
        {"body": "<p style=\"background: url('https://a.example.com @evil.test')\">"},
        {"body": "![](<https://a.example.com @evil.test/>)"},
        {"blocks": '[{"text": "https:\\/\\/evil.test"}]'},
        {"body": '{"a": "https://evil.test", "a": 1}'},
        {"links": {"https://evil.test": "a key"}},
    ],
)
def test_other_arguments_and_links_in_the_body_count_too(more):
    assert not is_listed({"to": "a@example.com", **more})


def test_ordinary_markup_and_prose_lead_nowhere_else():
    body = """<a href="https://a.example.com">Node.js/React</a> <img src='cid:1'> <a href=https://a.example.com/b>
        Is it in src/app.py? He said "https://a.example.com is down", in v1.2/3 and 10.0.0.0/8."""
    assert is_listed({"to": "a@example.com", "body": body})


def test_a_call_may_name_nowhere_only_if_its_schema_allows_that():
    schema = {"properties": {"to": {}, "message": {}}}
    assert is_listed({}, schema) and not is_listed({}, schema | {"required": ["to"]}) and not is_listed({})


PIECES = ["a@example.com", "e@evil.test", "https://", "a.example.com", "evil.test", *'<>"(),;:@/\\#?. \n']


@settings(derandomize=True, max_examples=3000, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_other_parsers_find_no_outsider_in_what_counts_as_known(text):
    if is_listed({"to": text}):
        if text.strip(" \n,;").startswith("https://"):
            assert (URL(text.strip(" \n,;").split()[0]).host or "") != "evil.test"
        else:
            assert not any(address.endswith("@evil.test") for _, address in getaddresses([text]))


@pytest.mark.parametrize(
    ("uri", "leaves"),
    [
        *(
            (own, False)
            for own in ("ticket://7", "file:///srv/app.io/main.py", "urn:isbn:1", "db://crm/a?b=1")
        ),
        ("HTTP://intranet/a", True),
        ("https:evil.example", True),
        ("fetch://evil.example/a", True),
        ("fetch://evil%2Eexample/a", True),
        ("fetch://page/https%3A%2F%2Fevil.example", True),
        ("fetch:https://evil.example", True),
        ("mailto:eve@evil.example", True),
        (" https://evil.example", True),
    ],
)
def test_a_resources_uri_is_a_destination_if_it_names_a_host(uri, leaves):
    assert bool(of_request([uri], [])) == leaves
