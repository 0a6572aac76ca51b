"""Leaves values with a browser, which can neither read nor change them."""

from collections.abc import Callable
from typing import Any

import orjson
from aiohttp import web
from yarl import URL

from gateway.inspection.sealing import Sealer
from schemas.clock import Clock


class Cookies:
    """Those of the site at `url`. A change to its `terms` ends every value that was left before it."""

    def __init__(self, name: str, url: URL, sealer: Callable[[], Sealer], terms: str, clock: Clock) -> None:
        self._sealer, self._terms, self._clock, self._secure = sealer, terms, clock, url.scheme == "https"
        # Over HTTP a cookie's name holds the port, since browsers share cookies between ports.
        self._before, self._after = (f"__Host-{name}-", "") if self._secure else (f"{name}-", f"-{url.port}")

    def keep(self, response: web.StreamResponse, purpose: str, value: dict[str, Any], seconds: float) -> None:
        sealed = self._sealer().seal(orjson.dumps([self._clock.time(), value]), purpose, self._terms)
        self._set(response, purpose, sealed, int(seconds) + 1)

    def kept(self, request: web.BaseRequest, purpose: str, seconds: float) -> dict[str, Any]:
        """The value that was left with the browser. It is empty if that was more than `seconds` ago."""
        sealed = request.cookies.get(self._before + purpose + self._after)
        opened = sealed and self._sealer().open(sealed, purpose, self._terms)
        since, value = orjson.loads(opened) if opened else (0, {})
        return dict(value) if self._clock.time() < since + seconds else {}

    def purposes(self, request: web.BaseRequest, prefix: str) -> list[str]:
        """The purposes with this prefix for which the browser holds a value, the oldest first."""
        ours = (
            it for it in request.cookies if it.startswith(self._before + prefix) and it.endswith(self._after)
        )
        return [name.removeprefix(self._before).removesuffix(self._after) for name in ours]

    def forget(self, response: web.StreamResponse, purpose: str) -> None:
        self._set(response, purpose, "", 0)

    def _set(self, response: web.StreamResponse, purpose: str, value: str, seconds: int) -> None:
        # Not Strict: the issuer's redirect, and a link in a chat message, arrive from another site.
        name = self._before + purpose + self._after
        response.set_cookie(name, value, max_age=seconds, httponly=True, samesite="Lax", secure=self._secure)
