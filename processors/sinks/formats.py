"""Each tool's message format. Text from traffic goes only where the tool reads no markup."""

import html
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Final

import orjson

from infra.store import Row
from schemas.alerts import OCSF_VERSION, PRODUCT, Alert
from schemas.config.alerts import Sink

Json = dict[str, Any]

MAX_SLACK_TEXT: Final = 3000
MAX_PAGERDUTY_SUMMARY: Final = 1024
MAX_ROW_TEXT: Final = 1000

_PAGERDUTY_SEVERITIES: Final = {"critical": "critical", "high": "error", "medium": "warning"}
_SYSLOG_SEVERITIES: Final = (6, 5, 4, 3, 2)  # for OCSF's 1 to 5
_SYSLOG_AUDIT: Final = 13  # the facility
_API_ACTIVITY, _OTHER = 6003, 99
_SUCCEEDED: Final = ("ok", "accepted", "input_required", "task")


def _headline(alert: Alert) -> str:
    return f"{alert.severity.capitalize()}: {alert.title}"


def _facts(alert: Alert) -> dict[str, str]:
    facts = {
        "Person": alert.person,
        "Agent": alert.agent,
        "Route": alert.route,
        "Target": alert.target,
        "Classes": ", ".join(alert.classes),
        "Rule": alert.rule,
        "Count": str(alert.count) if alert.count > 1 else "",
    }
    # On one line each, so that a value cannot pose as another fact.
    return {name: " ".join(value.split()) for name, value in facts.items() if value}


def _lines(alert: Alert) -> list[str]:
    facts = [f"{name}: {value}" for name, value in _facts(alert).items()]
    return [" ".join(alert.message.split()), *facts] if alert.message else facts


def _slack(alert: Alert, link: str, _: Sink) -> Json:
    def plain(text: str) -> Json:
        return {"type": "plain_text", "text": html.escape(text, quote=False)[:MAX_SLACK_TEXT], "emoji": False}

    blocks = [
        {"type": "header", "text": plain(_headline(alert))},
        {"type": "section", "text": plain("\n".join(_lines(alert)))},
        {"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Open in Customs>"}},
    ]
    return {"text": plain(_headline(alert))["text"], "blocks": blocks, "unfurl_links": False}


def _teams(alert: Alert, link: str, _: Sink) -> Json:
    """An Adaptive Card. Unlike a TextBlock or a FactSet, a TextRun reads no Markdown."""

    def plain(text: str, **style: str) -> Json:
        return {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, **style}]}

    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.4",
        "body": [plain(_headline(alert), weight="Bolder", size="Medium"), *map(plain, _lines(alert))],
        "actions": [{"type": "Action.OpenUrl", "title": "Open in Customs", "url": link}],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _pagerduty(alert: Alert, link: str, sink: Sink) -> Json:
    """Events API v2. The summary is passed on to chat tools, so it holds no text from traffic."""
    return {
        "routing_key": sink.routing_key and sink.routing_key.get_secret_value(),
        "event_action": "trigger",
        "dedup_key": alert.id,
        "payload": {
            "summary": f"Customs: {alert.title}"[:MAX_PAGERDUTY_SUMMARY],
            "source": "customs",
            "severity": _PAGERDUTY_SEVERITIES.get(alert.severity, "info"),
            "timestamp": alert.row()["time"],
            "class": alert.rule,
            "custom_details": {"Message": alert.message, **_facts(alert)},
        },
        "links": [{"href": link, "text": "Open in Customs"}],
    }


FOR_PEOPLE: Final[dict[str, Callable[[Alert, str, Sink], Json]]] = {
    "slack": _slack,
    "teams": _teams,
    "pagerduty": _pagerduty,
}


def _kind(ocsf: Json) -> str:
    return "call" if ocsf["class_uid"] == _API_ACTIVITY else "alert"


def splunk(ocsf: Json, sink: Sink) -> Json:
    """One event for the HTTP Event Collector."""
    envelope = {"time": ocsf["time"] / 1000, "source": "customs", "sourcetype": f"customs:{_kind(ocsf)}"}
    return envelope | ({"index": sink.index} if sink.index else {}) | {"event": ocsf}


def syslog(ocsf: Json) -> bytes:
    """RFC 5424, with the JSON as its message."""
    priority = 8 * _SYSLOG_AUDIT + _SYSLOG_SEVERITIES[ocsf["severity_id"] - 1]
    time = datetime.fromtimestamp(ocsf["time"] / 1000, UTC).isoformat(timespec="milliseconds")
    return f"<{priority}>1 {time} {socket.gethostname()} customs - {_kind(ocsf)} - ".encode() + orjson.dumps(
        ocsf
    )


def activity(row: Row, link: str) -> Json:
    """An audit row as an API Activity of OCSF. The whole row is under `unmapped`."""
    row = {name: value[:MAX_ROW_TEXT] if isinstance(value, str) else value for name, value in row.items()}
    succeeded = row["outcome"] in _SUCCEEDED and row["decision"] != "block"
    actor: Json = {"app_uid": row["agent"] or "unknown"}
    if row["person"]:
        actor["user"] = {"uid": row["person"], "name": row["person_name"] or row["person"]}
    return {
        "category_uid": 6,
        "class_uid": _API_ACTIVITY,
        "class_name": "API Activity",
        "activity_id": _OTHER,  # MCP does not say whether a call creates, reads, updates or deletes
        "activity_name": row["method"] or "unknown",
        "type_uid": _API_ACTIVITY * 100 + _OTHER,
        "severity_id": 2 if row["decision"] == "block" else 1,
        "time": int(row["time"].timestamp() * 1000),
        "duration": row["duration_us"] // 1000,
        "status_id": 0 if row["outcome"] == "unknown" else 1 if succeeded else 2,
        "status_code": str(row["status"]),
        "status_detail": row["reason"] or row["outcome"],
        "metadata": {"version": OCSF_VERSION, "product": PRODUCT, "uid": row["call_id"]},
        "actor": actor,
        "src_endpoint": {"name": actor["app_uid"]},
        "api": {"operation": row["method"] or "unknown", "service": {"name": row["route"] or "unknown"}},
        "resources": [{"name": row["target"]}] if row["target"] else [],
        "unmapped": row | {"url": link},
    }
