"""Outgoing requests go through the proxy that the environment names. Every address here is a test's own."""

import asyncio
import base64

import pytest
from aiohttp import web

from gateway.identity.fetch import FetchError, fetch_json
from infra.pools import pool_for
from tests.support.upstream import serving


@pytest.fixture
def servers(monkeypatch):
    """A server's URL, and who answered each request: it, or the proxy that stands before it."""
    answered = []

    def answering(name):
        async def handle(request):
            answered.append((name, request.headers.get("Proxy-Authorization")))
            return web.json_response({})

        return handle

    with serving(answering("server")) as url, serving(answering("proxy")) as proxy:
        for name in ("no_proxy", "NO_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.replace("://", "://ann:p%40ss@"))
        yield f"{url}/document", answered


def through_a_pool(url):
    with pool_for(url, retries=False) as pool:
        pool.request("POST", url)


@pytest.mark.parametrize("send", [through_a_pool, lambda url: asyncio.run(fetch_json(url))])
def test_a_request_takes_the_proxy_unless_its_host_is_exempt(servers, monkeypatch, send):
    url, answered = servers
    send(url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    send(url)
    assert answered == [("proxy", f"Basic {base64.b64encode(b'ann:p@ss').decode()}"), ("server", None)]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_learnt_url_that_is_private_never_reaches_the_proxy(servers, host):
    url, answered = servers
    with pytest.raises(FetchError, match="is not a public address"):
        await fetch_json(
            url.replace("http://127.0.0.1", f"https://{host}"), learnt_from="https://id.example.com"
        )
    assert answered == []
