"""Runs the manual's examples, on the demo's configuration and trail."""

import os
import re
import signal
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
import trustme

from console.services.policy.trial import Cases
from infra.config_file import load
from schemas.config import Config
from tests.support.programs import BIN, CUSTOMS, customs, eventually, free_port, listening, running

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/benchmarks/*/README.md")])
# CI and tests/infra/deploy run these, and the benchmarks are run by hand.
RUN_ELSEWHERE = re.compile(r"\./run |python3? -m |\.venv/|pip install |docker |cd infra")
SERVES = re.compile(r"customs (up|gateway|processors|console)\b(?! --link)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.name)


def demo_configuration(folder, samples):
    text = files("console.demo").joinpath("customs.yaml").read_text().replace(":9000", f":{samples}")
    (folder / "customs.yaml").write_text(re.sub(r":808\d", lambda _: f":{free_port()}", text))
    return folder


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder of a running stack that has heard the demo's story, and the samples' port."""
    samples = free_port()
    folder = demo_configuration(tmp_path_factory.mktemp("demo"), samples)
    with (
        running([CUSTOMS, "up"], folder / "up.log", cwd=folder),
        running([CUSTOMS, "demo", "--attach"], folder / "demo.log", cwd=folder),
    ):
        eventually(lambda: "A header that lies" in (folder / "demo.log").read_text())
        eventually(lambda: "translate" in customs("tools", "list", cwd=folder).stdout)
        eventually(lambda: "header." in customs("audit", "calls", "--format", "jsonl", cwd=folder).stdout)
        yield folder, samples


@pages_with("yaml")
def test_every_configuration_is_valid(page, tmp_path, monkeypatch):
    for text in blocks(page, "yaml"):
        for name in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(name, "https://example.com/" + "x" * 32)
        for name in re.findall(r"_file: ([\w.]+)|\$\{file:([\w.]+)\}", text):
            trustme.CA().cert_pem.write_to_path(tmp_path / "".join(name))
        (tmp_path / "example.yaml").write_text(text)
        load(tmp_path / "example.yaml", Cases if "\ncases:" in text else Config)


@pages_with("sh")
def test_every_command_succeeds(page, demo, tmp_path):
    folder, samples = demo
    script = "".join(blocks(page, "sh")).replace("\\\n", "").replace(":9000", f":{samples}")
    lines = [line for line in script.splitlines() if line.strip() and not RUN_ELSEWHERE.match(line)]
    if "customs import" in script:
        folder = tmp_path
        (folder / "mcp.json").write_text(blocks(page, "json")[0].replace(":9000", f":{samples}"))
    elif lines:
        demo_configuration(tmp_path, samples)
    for text in blocks(page, "yaml"):
        if name := re.match(r"# (\S+\.yaml)\n", text):
            (folder / name[1]).write_text(text)
    for line in lines:
        line = re.sub(r"customs import \S+", lambda init: f"{init[0]} --port {free_port()}", line)
        if re.search(r"\b[0-9a-f]{32}\b", line):
            call = customs("sql", "SELECT min(call_id) FROM calls", "--format", "csv", cwd=folder).stdout
            line = re.sub(r"\b[0-9a-f]{32}\b", call.split()[-1], line)
        if SERVES.match(line):
            serve(line, tmp_path)
        else:
            finish(line, folder)


def shell(line):
    return ["env", f"PATH={BIN}:{os.environ['PATH']}", "bash", "-o", "pipefail", "-c", line]


def finish(line, folder):
    if "--follow" in line:
        with running(shell(f"exec {line}"), folder / "follow.log", cwd=folder) as process:
            eventually(lambda: process.poll() is not None or (folder / "follow.log").read_text())
            assert process.poll() is None, (folder / "follow.log").read_text()
        return
    answers = {"input": "y\n", "text": True, "capture_output": True, "timeout": 120}
    done = subprocess.run(shell(line), cwd=folder, **answers)
    assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"


def serve(line, folder):
    port = int(re.search(r"admin_listen: \S+:(\d+)", (folder / "customs.yaml").read_text())[1])
    line = re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{port}", line)
    with running(shell(f"exec {line}"), folder / "serve.log", port=port, cwd=folder) as process:
        assert listening(port)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, (folder / "serve.log").read_text()


@pages_with("sql")
def test_every_query_runs(page, demo):
    for text in blocks(page, "sql"):
        if text.startswith(("SELECT", "WITH")):  # tests/infra/deploy runs the grants
            customs("sql", text, cwd=demo[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_every_named_test_exists(page):
    text = page.read_text()
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)(\S+?)\)", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], anchor
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in sources
