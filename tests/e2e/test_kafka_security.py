"""TLS, SASL and ACLs on the real broker, for the producer, the readers and Faust."""

import base64
import shutil
import socket
import subprocess
import time

import jwt
import pytest
from aiohttp import BasicAuth, web

from infra import local_kafka
from infra.log.kafka_tokens import token_provider
from schemas.config.log import Sasl
from tests.support.kafka import PASSWORD, kafka_settings, messages, shared_broker
from tests.support.programs import customs, eventually, free_port
from tests.support.stack import Stack
from tests.support.upstream import serving


def secured(kind, username="customs", password=PASSWORD, token_url=None):
    broker = shared_broker()
    tls = {"ca_file": str(broker.ca_file)}
    if kind == "certificate":
        return {
            "bootstrap": f"127.0.0.1:{broker.tls_port}",
            "tls": tls | {"cert_file": str(broker.client_file)},
        }
    sasl = {"mechanism": kind, "username": username, "password": password, "token_url": token_url}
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


@pytest.fixture
def token_url():
    async def issue(request):
        client, form = BasicAuth.decode(request.headers["Authorization"]), await request.post()
        if (client.login, client.password, form["grant_type"]) != ("customs", PASSWORD, "client_credentials"):
            return web.Response(status=401)
        claims = {"sub": "customs", "iat": int(time.time()) - 5, "exp": int(time.time()) + 600}
        return web.json_response({"access_token": jwt.encode(claims, None, "none"), "expires_in": 600})

    with serving(issue) as url:
        yield url


def test_a_token_that_is_refused_is_explained(tmp_path, token_url):
    kafka = kafka_settings() | secured("oauthbearer", password="not-the-password", token_url=token_url)
    said = Stack(tmp_path, kafka=kafka).customs("doctor", code=1).stdout
    assert "`sasl.token_url` answered 401" in said and "the-password" not in said


async def test_for_msk_a_token_is_signed_with_the_aws_credentials(monkeypatch):
    environment = {"ACCESS_KEY_ID": "test-id", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in environment.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    provider = token_provider(Sasl(mechanism="oauthbearer", aws_region="eu-west-1"))
    signed = base64.urlsafe_b64decode((token := await provider.token()) + "==").decode()
    assert signed.startswith("https://kafka.eu-west-1.amazonaws.com/") and "Credential=test-id" in signed
    assert await provider.token() is token


@pytest.mark.parametrize("kind", ["scram-sha-512", "certificate", "oauthbearer"])
def test_every_client_authenticates(tmp_path, kind, token_url):
    if kind.startswith("scram"):
        add_scram_user()
    kafka = kafka_settings()
    stack = Stack(
        tmp_path,
        kafka=kafka | secured(kind, token_url=token_url if kind == "oauthbearer" else None),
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
