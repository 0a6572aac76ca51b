"""The stages that carry alerts from their topics to ClickHouse and to a webhook."""

import base64
import hmac
import logging
from collections.abc import Sequence
from typing import Final

import orjson
import urllib3
from cachetools import LRUCache

from infra.tls import client_context
from processors.stages.base import Context, Stage
from processors.stages.rules.groups import MAX_GROUPS
from schemas.alerts import SEVERITIES, TOPICS, Alert, latest
from schemas.chain import DAY_US
from schemas.config import Config
from schemas.config.alerts import Webhook, signing_key
from schemas.errors import CustomsError
from schemas.log import Entry, Outgoing

logger = logging.getLogger(__name__)

POST_SECONDS: Final = 10
MAX_AGE_US: Final = DAY_US  # so that setting up a webhook does not send it a month of history
_NEVER_ACCEPTABLE: Final = (400, 413, 422)


class AlertTable(Stage):
    topics = TOPICS

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        if rows := [each.row() | {"ocsf": orjson.dumps(each.finding())} for each in latest(entries).values()]:
            self.context.store.insert("alerts", {column: [row[column] for row in rows] for column in rows[0]})
        return ()


class WebhookSender(Stage):
    """Sends an alert when it is raised, and again each time its count has doubled."""

    topics = TOPICS
    may_lag = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sent: LRUCache[str, int] = LRUCache(MAX_GROUPS)

    def check(self, config: Config) -> None:
        if webhook := config.alerts.webhook:
            _pool(webhook)

    def process(self, entries: Sequence[Entry]) -> Sequence[Outgoing]:
        if not (webhook := self.context.config.alerts.webhook):
            raise CustomsError("`alerts.webhook` is no longer set")
        wanted = SEVERITIES[SEVERITIES.index(webhook.min_severity) :]
        oldest = self.context.now() - MAX_AGE_US
        with _pool(webhook) as pool:
            for alert in latest(entries).values():
                recent = max(alert.time, alert.last_time) > oldest
                if recent and alert.severity in wanted and alert.count >= 2 * self._sent.get(alert.id, 0):
                    self._post(pool, webhook, alert)
                    self._sent[alert.id] = alert.count
        return ()

    def _post(self, pool: urllib3.PoolManager, webhook: Webhook, alert: Alert) -> None:
        body, identity = orjson.dumps(alert.finding()), f"{alert.id}-{alert.count}"
        now = self.context.now() // 1_000_000
        signature = hmac.digest(signing_key(webhook.secret), f"{identity}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "webhook-id": identity,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            with pool.request(
                "POST", webhook.url, body=body, headers=headers, preload_content=False
            ) as reply:
                status = reply.status
        except urllib3.exceptions.HTTPError as error:  # its text quotes the URL, which may hold a secret
            raise CustomsError(f"the webhook cannot be reached: {type(error).__name__}") from None
        if status in _NEVER_ACCEPTABLE:
            logger.error("the webhook refused alert %s with %d; it is not sent again", alert.id, status)
        elif status >= 300:
            raise CustomsError(f"the webhook answered {status}")


def _pool(webhook: Webhook) -> urllib3.PoolManager:
    """It neither retries nor follows redirects."""
    tls = webhook.tls and client_context(webhook.tls)
    return urllib3.PoolManager(ssl_context=tls, timeout=POST_SECONDS, retries=False)
