"""The deployment's files, as their own tools read them."""

import re
from pathlib import Path

import pytest

from infra import local_kafka
from infra.config_file import load_config
from schemas.errors import ConfigError
from tests.infra.deploy.image import ROOT, in_context, instructions
from tests.infra.deploy.stacks import model, output
from tests.support.programs import need


def test_ports_are_on_loopback_and_every_lasting_service_has_a_health_check():
    services = model()["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert len(ports) == 4 and {port["host_ip"] for port in ports} == {"127.0.0.1"}
    lasting = {
        name for name, service in services.items() if "restart" in service and "profiles" not in service
    }
    assert lasting == {name for name, service in services.items() if "healthcheck" in service}
    assert [name for name, service in services.items() if "profiles" in service] == ["demo"]


def test_images_are_pinned_and_ours_is_never_pulled():
    services = model()["services"].values()
    ours = [service for service in services if service["image"] == "mcp-customs:local"]
    assert {service["pull_policy"] for service in ours} == {"build", "never"}
    others = {service["image"] for service in services if service not in ours}
    others |= {rest.split()[0] for word, rest in instructions() if word == "FROM"}
    assert len(others) == 4
    assert all(re.search(r":\d+\.\d+\.\d+|^postgres:\d+\.\d+", name) for name in others)
    assert f"apache/kafka:{local_kafka.KAFKA_VERSION}" in others


def test_the_image_is_not_root_and_holds_no_keys_or_local_settings():
    assert dict(instructions())["USER"] == "10001:10001"
    assert [name for name, service in model()["services"].items() if "user" in service] == ["secrets"]
    assert in_context(Path("schemas/migrations/001_evidence.sql"))
    for path in (".customs/keys/seal.json", "infra/.customs/keys/seal.json", "infra/.env", "customs.yaml"):
        assert not in_context(Path(path)), path
    assert not in_context(Path("infra/deploy/customs/customs.yaml"))


def test_the_workflow_passes_actionlint():
    need("actionlint")
    output(["actionlint", ROOT / ".github/workflows/ci.yml"])


def test_the_scripts_pass_shellcheck():
    need("shellcheck")
    output(["shellcheck", *ROOT.glob("infra/deploy/*/*.sh")])


def test_a_password_is_read_from_a_file_and_a_missing_one_is_named(tmp_path):
    path = tmp_path / "customs.yaml"
    path.write_text('clickhouse: {url: "http://127.0.0.1:8123", password: "${file:my secret}"}')
    with pytest.raises(ConfigError, match=r"customs.yaml:1: clickhouse.password: .*my secret: No such file"):
        load_config(path)
    (tmp_path / "my secret").write_bytes(b"\xef\xbb\xbf: ${HOME} #\r\n")
    assert load_config(path).clickhouse.password.get_secret_value() == ": ${HOME} #"
