"""Which tools of different servers are taken for imitations of each other."""

import json

import pytest

from gateway.catalogue.definitions import Definition
from gateway.catalogue.imitation import Imitations
from tests.support.upstream import tool


@pytest.mark.parametrize(
    ("name", "endpoints", "suspect"),
    [
        ("list_tables", [], True),
        ("list_tables", [{"duck"}, {"lite"}], True),
        ("list_tables", [{"duck", "lite"}], False),
        ("1ist_tables", [{"duck", "lite"}], True),
    ],
)
def test_an_equal_name_is_innocent_only_behind_one_endpoint(name, endpoints, suspect):
    imitations = Imitations({"lite": "sqlite", "duck": "duckdb"}, endpoints)
    assert not imitations.among("lite", [Definition(json.dumps(tool("list_tables")).encode())])
    assert bool(imitations.among("duck", [Definition(json.dumps(tool(name)).encode())])) == suspect
