"""Connections for requests that are made from a thread."""

from typing import Any

import urllib3
from yarl import URL

from infra.http import proxy_for


def pool_for(url: str, **options: Any) -> urllib3.PoolManager:
    """A pool that reaches this URL, through the proxy that the environment names for it."""
    if not (proxy := proxy_for(URL(url))):
        return urllib3.PoolManager(**options)
    login = (
        urllib3.make_headers(proxy_basic_auth=f"{proxy.user}:{proxy.password or ''}") if proxy.user else {}
    )
    return urllib3.ProxyManager(str(proxy.origin()), proxy_headers=login, **options)
