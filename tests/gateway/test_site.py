"""Which origins may call."""

import pytest

from gateway.http.site import Site
from gateway.refusal import Refusal
from schemas.config import Config


def test_an_origin_may_have_any_scheme():
    site = Site(Config(allowed_origins=["chrome-extension://AbCd", "vscode-webview://id/"]), None)
    for origin in ("chrome-extension://abcd", "vscode-webview://id"):
        site.check({"origin": origin, "host": "127.0.0.1:8080"})
    with pytest.raises(Refusal):
        site.check({"origin": "chrome-extension://other", "host": "127.0.0.1:8080"})
    with pytest.raises(ValueError, match="must be an origin"):
        Config(allowed_origins=["null"])
