"""TLS, SASL and ACLs on the real broker, for the producer, the readers and Faust."""

import shutil
import socket
import subprocess

import pytest

from infra import local_kafka
from tests.support.kafka import PASSWORD, kafka_settings, messages, shared_broker
from tests.support.programs import customs, eventually, free_port
from tests.support.stack import Stack


def secured(kind, username="customs", password=PASSWORD):
    broker = shared_broker()
    tls = {"ca_file": str(broker.ca_file)}
    if kind == "certificate":
        return {
            "bootstrap": f"127.0.0.1:{broker.tls_port}",
            "tls": tls | {"cert_file": str(broker.client_file)},
        }
    sasl = {"mechanism": kind, "username": username, "password": password}
    return {"bootstrap": f"127.0.0.1:{broker.sasl_port}", "tls": tls, "sasl": sasl}


def add_scram_user():
    tool = [
        "java",
        "-XX:TieredStopAtLevel=1",
        "-cp",
        local_kafka.libraries() / "*",
        "kafka.admin.ConfigCommand",
    ]
    user = [
        "--entity-type",
        "users",
        "--entity-name",
        "customs",
        "--add-config",
        f"SCRAM-SHA-512=[password={PASSWORD}]",
    ]
    subprocess.run([*tool, "--bootstrap-server", shared_broker().bootstrap, "--alter", *user], check=True)


@pytest.mark.parametrize("kind", ["scram-sha-512", "certificate"])
def test_every_client_authenticates(tmp_path, kind):
    if kind.startswith("scram"):
        add_scram_user()
    kafka = kafka_settings()
    stack = Stack(
        tmp_path,
        kafka=kafka | secured(kind),
        routes={"crm": {"upstream": f"http://127.0.0.1:{free_port()}/mcp"}},
    )
    with stack.running("gateway"), stack.running("processors", "--stage", "rules"):
        stack.call("echo")
        eventually(lambda: "agent.denied" in stack.customs("alerts").stdout)
    assert messages(kafka, "alerts.security")
    assert PASSWORD not in stack.log.read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: secured("plain", username="stranger"), "TopicAuthorizationFailed"),
        (lambda: secured("plain", password="not-the-password"), "`sasl`"),
        (lambda: secured("plain") | {"tls": {}}, "`tls`"),
    ],
    ids=["no access", "wrong password", "unknown authority"],
)
def test_a_refusal_is_explained(tmp_path, change, cause):
    said = Stack(tmp_path, kafka=kafka_settings() | change()).customs("alerts", code=1).stderr
    assert cause in said and "Traceback" not in said and "the-password" not in said


def test_the_local_broker_names_what_is_in_its_way(tmp_path):
    port, folder = free_port(), ("--data-dir", tmp_path)
    bare = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert "Java 17" in customs("kafka", "--port", port, *folder, code=1, env=bare).stderr
    in_use = ("--data-dir", shared_broker().folder / "data")
    assert "another Kafka" in customs("kafka", "--port", port, *in_use, code=1).stderr
    (tmp_path / "java").symlink_to(shutil.which("java"))
    assert "Maven" in customs("kafka", "--port", port, *folder, code=1, env=bare).stderr
    with socket.create_server(("127.0.0.1", port)):
        assert "already in use" in customs("kafka", "--port", port, *folder, code=1).stderr
