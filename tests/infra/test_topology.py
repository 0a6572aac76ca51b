"""A ClickHouse on which a read may miss the last write is refused by name."""

import itertools
import json
import uuid

import aiohttp
import pytest
from aiohttp import web

from tests.support import clickhouse
from tests.support.programs import customs
from tests.support.stack import fetch
from tests.support.upstream import serving


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with clickhouse.front(tmp_path_factory.mktemp("node")) as url:
        yield url


def refusal(folder, url, database):
    (folder / "customs.yaml").write_text(json.dumps({"clickhouse": {"url": url, "database": database}}))
    return customs("audit", "erase", "--person", "alice", "--yes", cwd=folder, code=2).stderr


def proxy(nodes, **settings):
    """Takes turns between the nodes, and adds the settings to each query."""
    turns = itertools.cycle(nodes)

    async def forward(request):
        headers = {name: value for name, value in request.headers.items() if name == "Content-Type"}
        options = {"params": {**request.query, **settings}, "data": await request.read(), "headers": headers}
        async with aiohttp.request("POST", next(turns), **options) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    return serving(forward)


def test_a_replicated_table_is_refused(node, tmp_path):
    # Without a Keeper such a table can be attached, though not created.
    attach = f"ATTACH TABLE copied.bodies UUID '{uuid.uuid4()}' (x Int8)"
    for sql in ("CREATE DATABASE copied", f"{attach} ENGINE = ReplicatedMergeTree('/t', 'r') ORDER BY x"):
        assert fetch(f"{node}/", "POST", sql.encode()).status == 200
    assert "the table bodies on the ReplicatedMergeTree engine" in refusal(tmp_path, node, "copied")


def test_a_server_in_cloud_mode_is_refused_before_anything_is_written(node, tmp_path):
    with proxy([node], cloud_mode="1") as url:
        assert "is ClickHouse Cloud" in refusal(tmp_path, url, "hosted")
    assert fetch(f"{node}/", "POST", b"EXISTS DATABASE hosted").body == b"0\n"


def test_a_load_balancer_is_refused(node, tmp_path):
    with clickhouse.front(tmp_path / "other") as other, proxy([node, other]) as url:
        assert "is a load balancer" in refusal(tmp_path, url, "spread")
