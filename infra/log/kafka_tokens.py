"""Tokens for SASL OAUTHBEARER: from an OAuth server, or signed with AWS credentials for Amazon MSK."""

import asyncio
import threading
import time
from importlib.util import find_spec
from typing import Final
from urllib.parse import quote_plus

import urllib3
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import AuthenticationFailedError
from cachetools import cached

from infra.pools import pool_for
from schemas.config.log import Sasl
from schemas.errors import ConfigError

FETCH_SECONDS: Final = 5
REUSED_SHARE: Final = 0.5  # of a token's life


class _Provider(AbstractTokenProvider):  # type: ignore[misc]
    """Serves every client of the process, whichever thread it runs in."""

    def __init__(self, settings: Sasl) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._token, self._renew_at = "", float("-inf")

    def extensions(self) -> dict[str, str]:
        return self._settings.extensions

    async def token(self) -> str:
        return await asyncio.to_thread(self._current)

    def _current(self) -> str:
        with self._lock:
            if time.monotonic() >= self._renew_at:
                try:
                    self._token, seconds = self._sign() if self._settings.aws_region else self._fetch()
                except AuthenticationFailedError:
                    raise
                except Exception as error:  # its text may quote a secret
                    raise AuthenticationFailedError(f"no token for `sasl`: {type(error).__name__}") from None
                self._renew_at = time.monotonic() + seconds * REUSED_SHARE
            return self._token

    def _sign(self) -> tuple[str, float]:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

        token, expires_ms = MSKAuthTokenProvider.generate_auth_token(self._settings.aws_region)
        return token, expires_ms / 1000 - time.time()

    def _fetch(self) -> tuple[str, float]:
        sasl = self._settings
        form = {"grant_type": "client_credentials"} | ({"scope": sasl.scope} if sasl.scope else {})
        # RFC 6749, 2.3.1
        client = f"{quote_plus(sasl.username)}:{quote_plus(sasl.password.get_secret_value())}"
        with pool_for(str(sasl.token_url), timeout=FETCH_SECONDS, retries=False) as pool:
            headers = urllib3.make_headers(basic_auth=client)
            reply = pool.request(
                "POST", str(sasl.token_url), fields=form, headers=headers, encode_multipart=False
            )
        if reply.status != 200:
            raise AuthenticationFailedError(f"`sasl.token_url` answered {reply.status}")
        return reply.json()["access_token"], float(reply.json().get("expires_in", 60))


@cached({}, key=lambda settings: (repr(settings), settings.password.get_secret_value()))
def token_provider(settings: Sasl) -> _Provider:
    if settings.aws_region and not find_spec("aws_msk_iam_sasl_signer"):
        raise ConfigError("kafka.sasl.aws_region: needs the extra; in a clone, pip install '.[msk]'")
    return _Provider(settings)
