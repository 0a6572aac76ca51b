import base64
import dataclasses
import hmac
import json
import re
from pathlib import Path

import pytest
from aiohttp import web

from processors.stages.delivery import WebhookSender
from schemas.alerts import RULES, Alert
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Entry
from tests.support.programs import free_port
from tests.support.stages import context
from tests.support.upstream import serving

PAGE = Path(__file__).parents[3] / "docs/alerts.md"
KEY = b"0123456789abcdef0123456789abcdef"
ALERT = Alert("a", "tool.denied", "medium", "A tool was refused")


def entries(*changes):
    return [Entry("alerts", 0, dataclasses.replace(ALERT, **change).outgoing().value) for change in changes]


def sender(url, secret=f"whsec_{base64.b64encode(KEY).decode()}"):  # noqa: B008
    return WebhookSender(context(Config(alerts={"webhook": {"url": f"{url}/path-secret", "secret": secret}})))


@pytest.fixture
def receiver():
    received, statuses = [], []

    async def handle(request):
        received.append((request.headers, await request.read()))
        return web.Response(status=statuses.pop(0) if statuses else 204, headers={"Location": "/elsewhere"})

    with serving(handle) as url:
        yield url, received, statuses


def ids(received):
    return [headers["webhook-id"] for headers, _ in received]


@pytest.mark.parametrize("secret", [KEY.decode(), f"whsec_{base64.b64encode(KEY).decode()}"])
def test_the_receiver_can_check_the_signature(receiver, secret):
    url, received, _ = receiver
    sender(url, secret).process(entries({}))
    ((headers, body),) = received
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert (
        headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    )
    assert json.loads(body) == json.loads(ALERT.outgoing().value)


def test_lesser_old_and_barely_grown_alerts_are_not_sent(receiver):
    url, received, _ = receiver
    stage = sender(url)
    stage.process(
        [*entries({"id": "low", "severity": "low"}, {"id": "old", "time": 1}), Entry("", 0, b"junk")]
    )
    for count in (1, 1, 10, 11, 20):
        stage.process(entries({"count": count}))
    assert ids(received) == ["a-1", "a-10", "a-20"]


@pytest.mark.parametrize("status", [307, 401, 503])
def test_a_failed_delivery_is_tried_again_without_those_that_succeeded(receiver, status):
    url, received, statuses = receiver
    statuses += [200, 400, status]
    stage, batch = sender(url), entries({}, {"id": "unacceptable"}, {"id": "b"})
    with pytest.raises(CustomsError, match=str(status)):
        stage.process(batch)
    stage.process(batch)
    assert ids(received) == ["a-1", "unacceptable-1", "b-1", "b-1"]


def test_an_error_does_not_quote_the_url():
    with pytest.raises(CustomsError, match="cannot be reached") as raised:
        sender(f"http://127.0.0.1:{free_port()}").process(entries({}))
    assert "path-secret" not in str(raised.value)


def test_the_documented_receiver_accepts_only_what_was_signed(receiver):
    url, received, _ = receiver
    sender(url).process(entries({}))
    ((headers, body),) = received
    page = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], page)
    assert page["is_authentic"](KEY, headers, body) and not page["is_authentic"](KEY, headers, body + b" ")


def test_the_page_lists_every_rule():
    for rule, (severity, _) in RULES.items():
        assert f"| `{rule}` | {severity} |" in PAGE.read_text()
