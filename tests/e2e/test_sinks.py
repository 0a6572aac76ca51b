"""Alerts and audit rows reach Splunk's collector and syslog, whatever happens on the way.

With CUSTOMS_TEST_HEC=1, the OpenTelemetry Collector's receiver takes Splunk's place too. That needs Go.
"""

import json
import os

import pytest

from tests.support.kafka import kafka_settings
from tests.support.programs import eventually, free_port
from tests.support.sinks import MockCollector, OpenTelemetryCollector, check_ocsf, rsyslog
from tests.support.stack import Stack
from tests.support.upstream import Upstream, tool

COLLECTORS = [MockCollector, *([OpenTelemetryCollector] if os.environ.get("CUSTOMS_TEST_HEC") else [])]


def identities(events):
    return {event.get("finding_info", event["metadata"])["uid"] for event in events}


def alerts(stack):
    return [json.loads(line) for line in stack.customs("alerts", "--format", "jsonl").stdout.splitlines()]


@pytest.mark.parametrize("collector", COLLECTORS)
@pytest.mark.parametrize("log", ["journal", "kafka"])
def test_none_is_missing_after_an_outage_and_a_kill_and_what_is_refused_can_be_sent_again(
    tmp_path, log, collector
):
    port = free_port()

    def traffic(person):
        for name in ("echo", "echo", "forbidden"):
            stack.call(name, {}, token=stack.token(person=person))

    def logged():
        text = path.read_text() if (path := tmp_path / "syslog.txt").exists() else ""
        lines = [line.split(" ", 3) for line in text.split("\n")[:-1]]
        assert {tuple(line[:3]) for line in lines} <= {("13", "customs", "alert"), ("13", "customs", "call")}
        return [json.loads(line[3]) for line in lines]

    with Upstream([tool("echo")]).running() as upstream, collector(tmp_path).running() as splunk:
        sinks = [
            {"type": "splunk", "url": splunk.url, "token": "hec", "calls": True},
            {"type": "syslog", "url": f"tcp://127.0.0.1:{port}", "calls": True},
        ]
        routes = {"crm": {"upstream": upstream.url, "agents": {"bot": {"tools": ["echo"]}}}}
        kafka = kafka_settings() if log == "kafka" else None
        stack = Stack(tmp_path, routes=routes, kafka=kafka, alerts={"sinks": sinks})
        with stack.running("gateway"):
            with stack.running("processors") as processors:
                traffic("ada")
                eventually(lambda: len(identities(splunk.events)) == 4, what="Splunk, while syslog is down")
                splunk.fail()
                traffic("bob")
                eventually(lambda: splunk.outage in stack.log.read_text())
                processors.kill()
            traffic("eve")
            stack.rows()  # on the journal this runs the stages, and must leave the sinks their events
            splunk.recover()
            with rsyslog(tmp_path, port), stack.running("processors"):
                eventually(lambda: len(identities(splunk.events)) == len(identities(logged())) == 12)
                wanted = {row["call_id"] for row in stack.rows()} | {each["id"] for each in alerts(stack)}
                assert identities(splunk.events) == identities(logged()) == wanted
                for event in (*splunk.events, *logged()):
                    check_ocsf(event)
                if kafka or collector is not MockCollector:  # only the mock can be made to refuse
                    return

                splunk.status = 400
                traffic("joe")
                eventually(lambda: len(identities(logged())) == 18, what="two alerts about Splunk, by syslog")
                splunk.status = 200
                for alert in alerts(stack):
                    if alert["rule"] == "sink.refused":
                        stack.customs(*alert["message"].partition("customs ")[2].split())
                assert len(identities(splunk.events)) == 16
                assert "sink splunk: it accepted" in stack.customs("doctor", "--send-test").stdout
                assert splunk.events[-1]["finding_info"]["title"] == "A test from customs doctor"
