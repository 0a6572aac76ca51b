"""Sends alerts and audit rows to the tools that teams have. Every function blocks."""

import base64
import hmac
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Final
from urllib.parse import urlsplit

import orjson
import urllib3

from infra.pools import pool_for
from infra.store import Row
from infra.tls import client_context
from processors.sinks import formats
from schemas.alerts import SEVERITIES, Alert
from schemas.config import Config
from schemas.config.alerts import Sink, signing_key
from schemas.config.base import ClientTls
from schemas.errors import CustomsError, TryLater

SEND_SECONDS: Final = 10
ROWS_AT_ONCE: Final = 250  # well under the megabyte that Splunk Cloud takes
MAX_RETRY_AFTER_SECONDS: Final = 3600
_NOT_CLOSED: Final = "did not read to the end and close the connection"
_NEVER_ACCEPTABLE: Final = (400, 413, 422)


class Refused(CustomsError):
    """The sink would refuse the same message again. Any other `CustomsError` is worth another try."""


class Sender:
    """One sink. No error quotes its URL, which may hold a secret."""

    def __init__(self, config: Config, name: str, now: int) -> None:
        if not (sink := config.alerts.named_sinks().get(name)):
            known = ", ".join(config.alerts.named_sinks()) or "none"
            raise CustomsError(f"there is no sink named {name}. The sinks are: {known}")
        self.sink, self._config, self._name, self._now = sink, config, name, now

    def wants(self, alert: Alert) -> bool:
        """A sink is not told of its own refusals, which it might refuse in turn."""
        own = alert.rule.startswith("sink.") and alert.target == self._name
        return not own and SEVERITIES.index(alert.severity) >= SEVERITIES.index(self.sink.min_severity)

    def send_alert(self, alert: Alert) -> None:
        link = f"{self._config.console_url}/alerts/{alert.id}"
        if self.sink.type in formats.FOR_PEOPLE:
            self._post(orjson.dumps(formats.FOR_PEOPLE[self.sink.type](alert, link, self.sink)))
            return
        finding: dict[str, Any] = dict(alert.finding())
        if self._name != "alerts.webhook":
            finding["finding_info"]["src_url"] = link
        self._send([finding], orjson.dumps(finding), f"{alert.id}-{alert.count}")

    def send_calls(self, rows: Sequence[Row]) -> None:
        """At most `ROWS_AT_ONCE` rows of the `calls` view."""
        activities = [
            formats.activity(row, f"{self._config.console_url}/calls/{row['call_id']}") for row in rows
        ]
        body = orjson.dumps(activities)
        self._send(activities, body, sha256(body).hexdigest()[:32])

    def _send(self, ocsf: list[dict[str, Any]], body: bytes, identity: str) -> None:
        if self.sink.type == "syslog":
            self._stream([formats.syslog(event) for event in ocsf])
        elif self.sink.type == "splunk":
            token = self.sink.token.get_secret_value() if self.sink.token else ""
            lines = [orjson.dumps(formats.splunk(event, self.sink)) for event in ocsf]
            self._post(b"\n".join(lines), {"Authorization": f"Splunk {token}"})
        else:
            self._post(body, _standard_webhook(self.sink, identity, self._now // 1_000_000, body))

    def _post(self, body: bytes, headers: dict[str, str] | None = None) -> None:
        url, tls = self.sink.url.get_secret_value(), self.sink.tls and client_context(self.sink.tls)
        if self.sink.type == "splunk" and urlsplit(url).path in ("", "/"):
            url = f"{url.rstrip('/')}/services/collector/event"
        sent = urllib3.HTTPHeaderDict({"Content-Type": "application/json", **(headers or {})})
        sent.update({name: value.get_secret_value() for name, value in self.sink.headers.items()})
        try:
            # With no retries, it follows no redirect either.
            with pool_for(url, ssl_context=tls, timeout=SEND_SECONDS, retries=False) as pool:
                reply = pool.request("POST", url, body=body, headers=sent, preload_content=False)
                reply.close()
        except urllib3.exceptions.HTTPError as error:
            raise CustomsError(f"{self._name} cannot be reached: {type(error).__name__}") from None
        if reply.status in _NEVER_ACCEPTABLE:
            raise Refused(f"{self._name} answered {reply.status}")
        if reply.status >= 300:
            seconds = 0.0
            with suppress(urllib3.exceptions.InvalidHeader):
                seconds = urllib3.Retry().get_retry_after(reply) or 0
            raise TryLater(f"{self._name} answered {reply.status}", min(seconds, MAX_RETRY_AFTER_SECONDS))

    def _stream(self, messages: list[bytes]) -> None:
        """Syslog acknowledges nothing, so a batch counts as sent once the receiver has read to its end."""
        url = urlsplit(self.sink.url.get_secret_value())
        fault = "cannot be reached"
        try:
            with socket.create_connection((url.hostname, url.port or 0), SEND_SECONDS) as plain:
                if url.scheme == "tcp":
                    plain.sendall(b"".join(message + b"\n" for message in messages))
                    fault = _NOT_CLOSED
                    plain.shutdown(socket.SHUT_WR)
                    plain.recv(1)
                    return
                context = client_context(self.sink.tls or ClientTls())
                with context.wrap_socket(plain, server_hostname=url.hostname) as secure:
                    secure.sendall(b"".join(b"%d %b" % (len(each), each) for each in messages))  # RFC 5425
                    fault = _NOT_CLOSED
                    with suppress(ssl.SSLEOFError):
                        secure.unwrap()
        except OSError as error:
            raise CustomsError(f"{self._name} {fault}: {type(error).__name__}") from None


def _standard_webhook(sink: Sink, identity: str, seconds: int, body: bytes) -> dict[str, str]:
    headers = {"webhook-id": identity, "webhook-timestamp": str(seconds)}
    if sink.secret:
        signature = hmac.digest(signing_key(sink.secret), f"{identity}.{seconds}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    return headers
