import base64
import dataclasses
import hmac
import json
import re
import socket
import ssl
import threading
from pathlib import Path

import pytest
import trustme
from aiohttp import web
from pydantic import ValidationError

from processors.stages.delivery import SWEEP_US, UNENDED_US, AlertDelivery, CallDelivery
from schemas.alerts import Alert
from schemas.config import Config
from schemas.errors import CustomsError, TryLater
from schemas.log import Entry
from tests.support.programs import free_port
from tests.support.sinks import check_ocsf
from tests.support.stages import context
from tests.support.trail import open_trail
from tests.support.upstream import serving

PAGE = Path(__file__).parents[3] / "docs/alerts.md"
KEY = b"0123456789abcdef0123456789abcdef"
ALERT = Alert("a", "tool.denied", "medium", "A tool was refused")


def entries(*changes):
    return [Entry("alerts", 0, dataclasses.replace(ALERT, **change).outgoing().value) for change in changes]


def sender(url, secret=f"whsec_{base64.b64encode(KEY).decode()}"):  # noqa: B008
    webhook = {"url": f"{url}/path-secret", "secret": secret}
    return AlertDelivery("alerts.webhook", context(Config(alerts={"webhook": webhook})))


def sink(kind, url, **more):
    return AlertDelivery(kind, context(Config(alerts={"sinks": [{"type": kind, "url": url, **more}]})))


@pytest.fixture
def receiver():
    received, statuses = [], []

    async def handle(request):
        received.append((request.headers, await request.read()))
        return web.Response(
            status=statuses.pop(0) if statuses else 204,
            headers={"Location": "/elsewhere", "Retry-After": "7"},
        )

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


MARKUP = "<!channel> <https://evil.example|here> [x](https://evil.example) <at>Ana</at> *b*\nPerson: ceo"
HOSTILE = {"target": MARKUP, "message": "&" * 1000, "person": "ada", "severity": "high"}
LINK = "http://127.0.0.1:8081/alerts/a"


def delivered(receiver, kind, **more):
    url, received, _ = receiver
    sink(kind, url, **more).process(entries(HOSTILE if kind != "slack" else HOSTILE | {"message": MARKUP}))
    ((headers, body),) = received
    assert headers["Content-Type"] == "application/json"
    return headers, json.loads(body)


def test_slack_gets_blocks_in_which_only_the_link_is_markup(receiver):
    _, message = delivered(receiver, "slack")
    header, facts, link = (block["text"] for block in message["blocks"])
    assert message["text"] == header["text"] == "High: A tool was refused"
    assert (header["type"], facts["type"], link["text"]) == (
        "plain_text",
        "plain_text",
        f"<{LINK}|Open in Customs>",
    )
    assert "<" not in facts["text"] and "&lt;!channel&gt;" in facts["text"]
    assert [line for line in facts["text"].splitlines() if line.startswith("Person")] == ["Person: ada"]
    sink("slack", receiver[0]).process(entries(HOSTILE))
    assert len(json.loads(receiver[1][1][1])["blocks"][1]["text"]["text"]) == 3000


def test_teams_gets_a_card_of_text_runs(receiver):
    _, message = delivered(receiver, "teams")
    (attachment,) = message["attachments"]
    assert (message["type"], attachment["contentType"]) == (
        "message",
        "application/vnd.microsoft.card.adaptive",
    )
    card = attachment["content"]
    runs = [run for block in card["body"] for run in block["inlines"]]
    assert {block["type"] for block in card["body"]} == {"RichTextBlock"} and {
        run["type"] for run in runs
    } == {"TextRun"}
    assert any("[x](" in run["text"] for run in runs) and card["actions"][0]["url"] == LINK


def test_pagerduty_gets_a_trigger_with_the_alerts_id(receiver):
    _, event = delivered(receiver, "pagerduty", routing_key="r" * 32)
    assert (event["routing_key"], event["event_action"], event["dedup_key"]) == ("r" * 32, "trigger", "a")
    assert (event["payload"]["summary"], event["payload"]["severity"]) == (
        "Customs: A tool was refused",
        "error",
    )
    assert event["payload"]["source"] and event["links"][0]["href"] == LINK


def test_a_webhook_gets_ocsf_with_the_users_headers(receiver):
    headers, finding = delivered(receiver, "webhook", headers={"Authorization": "Bearer abc"})
    check_ocsf(finding)
    assert (headers["Authorization"], finding["finding_info"]["src_url"]) == ("Bearer abc", LINK)


def test_syslog_over_tls_is_framed_by_length(tmp_path):
    authority, server, read = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def receive():
        with (
            server.wrap_socket(listener.accept()[0], server_side=True) as peer,
            peer.makefile("rb") as stream,
        ):
            read.append(stream.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=receive, daemon=True).start()
        url = f"tls://127.0.0.1:{listener.getsockname()[1]}"
        sink("syslog", url, tls={"ca_file": tmp_path / "ca.pem"}).process(entries(HOSTILE))
    length, _, message = read[0].partition(b" ")
    assert int(length) == len(message) and message.startswith(b"<107>1 ") and b"\n" not in message


def test_a_syslog_receiver_that_never_closes_is_not_called_unreachable(monkeypatch):
    monkeypatch.setattr("processors.sinks.SEND_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(CustomsError, match="did not read to the end and close"),
    ):
        sink("syslog", f"tcp://127.0.0.1:{listener.getsockname()[1]}").process(entries(HOSTILE))


def test_retry_after_is_passed_on_and_what_is_given_up_raises_one_alert(receiver):
    url, received, statuses = receiver
    statuses += [429, 400, 400]
    stage, batch = sink("slack", url), entries({}, {"id": "b"}, {"id": "old", "time": 1})
    with pytest.raises(TryLater) as raised:
        stage.process(batch)
    assert raised.value.seconds == 7
    sent = [*stage.process(batch), *stage.finish()]
    alerts = [Alert.decode(each.value) for each in sent]
    assert [(each.rule, each.count) for each in alerts] == [
        ("sink.skipped", 1),
        ("sink.refused", 1),
        ("sink.refused", 2),
    ]
    assert "customs resend slack --since 1970-01-01T00:00:00Z" in alerts[0].message
    assert stage.process([Entry("", 0, each.value) for each in sent]) == [] and len(received) == 3


def test_a_call_that_never_ends_is_sent_too_even_across_a_restart(receiver, tmp_path):
    url, received, _ = receiver

    def outcomes():
        found = [each["unmapped"]["outcome"] for _, body in received for each in json.loads(body)]
        received.clear()
        return found

    def log(start):
        return [Entry("a", *pair) for pair in enumerate(trail.logs["a"])][start:]

    settings = {"alerts": {"sinks": [{"type": "webhook", "url": url, "calls": True}]}}
    with open_trail(tmp_path, json.dumps(settings)) as trail:
        trail.append(trail.events()[0], *trail.events())
        (stage := CallDelivery("webhook", trail.ledger.context)).process(log(0))
        assert outcomes() == ["ok"]
        trail.behind, stage.caught_up = -UNENDED_US - SWEEP_US, {"a"}
        stage.tick()
        assert outcomes() == ["unknown"]
        trail.calls(1)
        CallDelivery("webhook", trail.ledger.context).process(log(3))
        assert outcomes() == ["ok", "unknown"]


@pytest.mark.parametrize(
    ("sinks", "problem"),
    [
        ([{"type": "slack", "url": "http://hooks.example.com/path-secret"}], "https"),
        ([{"type": "slack", "url": "https://a.example", "calls": True}], "calls is only for"),
        ([{"type": "splunk", "url": "https://a.example"}], "needs a token"),
        ([{"type": "splunk", "url": "https://a.example", "token": "path-secret\r"}], "one line"),
        ([{"type": "PagerDuty"}], "needs a routing_key"),
        ([{"type": "syslog", "url": "udp://a.example:514"}], "UDP"),
        ([{"type": "teams", "url": "https://a.example", "name": "x"}] * 2, "same name"),
    ],
)
def test_a_mistake_in_a_sink_is_named_and_no_secret_is_quoted(sinks, problem):
    with pytest.raises(ValidationError, match=problem) as raised:
        Config(alerts={"sinks": sinks})
    assert "path-secret" not in str(raised.value)
