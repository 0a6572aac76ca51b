"""The deployment's files, as their own tools read them."""

import os
import re
import shutil
import subprocess
import sys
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


def test_clickhouse_keeps_one_log_table_and_that_expires(tmp_path):
    (mount,) = [each for each in model()["services"]["clickhouse"]["volumes"] if each["type"] == "bind"]
    (tmp_path / "config.d").mkdir()
    shutil.copy(mount["source"], tmp_path / Path(mount["target"]).relative_to("/etc/clickhouse-server"))
    # The busiest of those that a server turns on by default.
    busy = ("query_log", "trace_log", "text_log", "metric_log", "asynchronous_metric_log", "part_log")
    sections = "".join(f"<{name}><table>{name}</table></{name}>" for name in busy)
    (tmp_path / "config.xml").write_text(f"<clickhouse>{sections}</clickhouse>")
    script = """import chdb, sys
engine = chdb.connect(sys.argv[1])
engine.query("SYSTEM FLUSH LOGS")
print(engine.query("SELECT name, engine_full FROM system.tables WHERE engine = 'MergeTree'", "TSV"))"""
    tables = output([sys.executable, "-c", script, f"{tmp_path}/data?config-file={tmp_path}/config.xml"])
    assert re.fullmatch(r"query_log\t.* TTL event_date \+ toIntervalDay\(3\).*", tables.strip()), tables


def test_the_workflow_passes_actionlint():
    need("actionlint")
    output(["actionlint", ROOT / ".github/workflows/ci.yml"])


def test_the_scripts_pass_shellcheck():
    need("shellcheck")
    output(["shellcheck", ROOT / "run", ROOT / ".ci/run", *ROOT.glob("infra/deploy/*/*.sh")])


@pytest.mark.parametrize(
    ("python", "system", "machine", "release", "refusal"),
    [
        ((3, 15), "Linux", "x86_64", "2.36", "3.11 to 3.14, not 3.15"),
        ((3, 10), "Linux", "x86_64", "2.36", "3.11 to 3.14, not 3.10"),
        ((3, 11), "Linux", "x86_64", "2.17", "glibc 2.28"),
        ((3, 11), "Linux", "x86_64", "", "glibc 2.28"),
        ((3, 11), "Darwin", "arm64", "14.7.1", "macOS 15"),
        ((3, 11), "Darwin", "x86_64", "15.1", "Apple silicon"),
        ((3, 14), "Darwin", "arm64", "26.0", None),
        ((3, 11), "Linux", "aarch64", "2.28", None),
    ],
)
def test_run_names_an_unsupported_platform_before_it_installs(
    tmp_path, python, system, machine, release, refusal
):
    for name in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text(
        f"import platform, sys; sys.version_info = {python}\n"
        f"platform.system, platform.machine = lambda: {system!r}, lambda: {machine!r}\n"
        f"platform.mac_ver, platform.libc_ver = lambda: [{release!r}], lambda: ['glibc', {release!r}]"
    )
    (pip := tmp_path / ".venv/bin/pip").parent.mkdir(parents=True)
    pip.write_text("#!/bin/sh\nexit 77\n")
    pip.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([tmp_path / "run", "demo"], env=env, capture_output=True, text=True)
    assert done.returncode == (2 if refusal else 77) and (refusal or "Installing") in done.stderr


def test_a_password_is_read_from_a_file_and_a_missing_one_is_named(tmp_path):
    path = tmp_path / "customs.yaml"
    path.write_text('clickhouse: {url: "http://127.0.0.1:8123", password: "${file:my secret}"}')
    with pytest.raises(ConfigError, match=r"customs.yaml:1: clickhouse.password: .*my secret: No such file"):
        load_config(path)
    (tmp_path / "my secret").write_bytes(b"\xef\xbb\xbf: ${HOME} #\r\n")
    assert load_config(path).clickhouse.password.get_secret_value() == ": ${HOME} #"
