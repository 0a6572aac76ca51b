"""The stages that carry alerts from their topics to ClickHouse and to a webhook."""

import base64
import binascii
import hmac
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Final

import aiohttp
import orjson

from infra.store import Store
from infra.tls import client_context
from processors.stages.rules.groups import MAX_GROUPS
from schemas import events
from schemas.alerts import SEVERITIES, Alert, latest
from schemas.bounded import Bounded
from schemas.config.alerts import Webhook
from schemas.errors import ConfigError, CustomsError
from schemas.log import Entry, Outgoing

logger = logging.getLogger(__name__)

POST_SECONDS: Final = 10
# So that setting up a webhook does not send it a month of history.
MAX_AGE_US: Final = 24 * 3600 * 1_000_000
_NEVER_ACCEPTABLE: Final = (400, 413, 422)


class AlertSink:
    def __init__(self, store: Store) -> None:
        self._store = store

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        if rows := [
            alert.row() | {"ocsf": orjson.dumps(alert.finding())} for alert in latest(entries).values()
        ]:
            self._store.insert("alerts", {column: [row[column] for row in rows] for column in rows[0]})
        return ()

    def tick(self) -> Sequence[Outgoing]:
        return ()


class WebhookSender:
    """Sends an alert when it is raised, and again each time its count has doubled."""

    def __init__(self, settings: Webhook, wait_for: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        self._settings, self._wait_for = settings, wait_for
        self._tls = client_context(settings.tls) if settings.tls else True
        self._sent: Bounded[str, int] = Bounded(MAX_GROUPS)
        secret = settings.secret.get_secret_value()
        try:
            encoded = secret.startswith("whsec_")
            self._key = (
                base64.b64decode(secret.removeprefix("whsec_"), validate=True) if encoded else secret.encode()
            )
        except binascii.Error:
            raise ConfigError("alerts.webhook.secret: what follows whsec_ must be Base64") from None

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        wanted = SEVERITIES[SEVERITIES.index(self._settings.min_severity) :]
        oldest = events.now() - MAX_AGE_US
        due = [
            alert
            for alert in latest(entries).values()
            if alert.severity in wanted
            and max(alert.time, alert.last_time) > oldest
            and alert.count >= 2 * self._sent.get(alert.id, 0)
        ]
        if due:
            self._wait_for(self._send(due))
        return ()

    def tick(self) -> Sequence[Outgoing]:
        return ()

    async def _send(self, alerts: list[Alert]) -> None:
        timeout = aiohttp.ClientTimeout(total=POST_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()) as session:
            for alert in alerts:
                # The URL may hold a secret, and aiohttp's errors quote it.
                try:
                    status = await self._post(session, alert)
                except (aiohttp.ClientError, TimeoutError) as error:
                    raise CustomsError(f"the webhook cannot be reached: {type(error).__name__}") from None
                if status in _NEVER_ACCEPTABLE:
                    logger.error(
                        "the webhook refused alert %s with %d; it is not sent again", alert.id, status
                    )
                elif status >= 300:
                    raise CustomsError(f"the webhook answered {status}")
                self._sent.put(alert.id, alert.count)

    async def _post(self, session: aiohttp.ClientSession, alert: Alert) -> int:
        body, identity, now = orjson.dumps(alert.finding()), f"{alert.id}-{alert.count}", int(time.time())
        signature = hmac.digest(self._key, f"{identity}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "webhook-id": identity,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        url = self._settings.url
        async with session.post(
            url, data=body, headers=headers, ssl=self._tls, allow_redirects=False
        ) as reply:
            return reply.status
