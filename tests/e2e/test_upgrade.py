"""What a released version stored opens whole in this one, with its configuration unchanged."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support import programs
from tests.support.kafka import kafka_settings
from tests.support.programs import eventually, missing, need
from tests.support.stack import Stack
from tests.support.third_party import cached, run
from tests.support.upstream import Upstream, text_result, tool

ROOT = Path(__file__).parents[2]
RELEASE = "2412dcb"
EMAIL = "jane.doe@example.org"


@pytest.fixture(scope="module")
def released():
    """The `customs` command of the release, installed from this repository's history."""

    def install(folder):
        try:
            run("git", "archive", f"--output={folder}/source.tar", RELEASE, cwd=ROOT)
        except AssertionError:
            missing(f"commit {RELEASE} in this clone's history")
        run("tar", "-xf", "source.tar", cwd=folder)
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
        run("venv/bin/pip", "install", "--quiet", "uv", cwd=folder)
        run("venv/bin/uv", "pip", "install", "--python", "venv", "-c", "constraints.txt", ".", cwd=folder)

    need("git")
    return str(cached("release", [RELEASE, sys.version], install) / "venv/bin/customs")


def lines(stack, *command):
    return [json.loads(line) for line in stack.customs(*command, "--format", "jsonl").stdout.splitlines()]


def use_the_release(stack, upstream):
    """Leaves one of everything behind, and calls that no processor has read. Gives a pseudonym."""
    with stack.running(program=programs.CUSTOMS) as process:
        assert len(stack.send("tools/list").result["tools"]) == 3
        pseudonym = re.search(r"\[CUSTOMS-[^]]+]", stack.call("customer", {}).text)[0]
        assert stack.call("echo", {"note": "to-be-erased"}, token=stack.token(person="ada")).result
        assert stack.call("unknown", {}).error
        stack.rows(count=4)
        eventually(lambda: lines(stack, "alerts", "--severity", "medium"))
        stack.customs("tools", "quarantine", "crm", "purge")
        stack.customs("agents", "suspend", "rogue", "--reason", "under investigation")
        stack.customs("audit", "erase", "--person", "ada", "--yes")
        stack.customs("audit", "export", "-o", stack.folder / "old.jsonl")
        (stack.folder / "old.pem").write_text(stack.customs("keys", "public").stdout)
        for _ in range(5):
            assert stack.call("echo", {"note": "kept"}).result
        os.killpg(process.pid, signal.SIGKILL)
    return pseudonym


@pytest.mark.parametrize("log", ["journal", "kafka"])
def test_everything_that_the_release_stored_opens(tmp_path, monkeypatch, released, log):
    with Upstream([tool(name) for name in ("customer", "echo", "purge")]).running() as upstream:
        upstream.answers["customer"] = text_result(f"Write to {EMAIL}")
        tools = {"customer": {}, "purge": {}, "echo": {"arguments": {"email": "pass"}}}
        agents = {"bot": {"tools": tools, "results": {"email": "pseudonymize"}}, "rogue": {"tools": ["*"]}}
        routes = {"crm": {"upstream": upstream.url, "agents": agents}}
        stack = Stack(tmp_path, routes=routes, kafka=kafka_settings() if log == "kafka" else None)
        with monkeypatch.context() as patch:
            patch.delenv("PYTHONPATH", raising=False)
            patch.setattr(programs, "CUSTOMS", released)
            pseudonym = use_the_release(stack, upstream)

        upstream.tools[1] = tool("echo", "Changed while Customs was down.")
        with stack.running():
            before = stack.rows(count=9)
            assert len(before) == 9
            assert "tool.denied" in [alert["rule"] for alert in lines(stack, "alerts")]
            listed = stack.send("tools/list").result["tools"]
            assert {each["name"]: each["description"] for each in listed} == dict.fromkeys(
                ("customer", "echo"), "A tool."
            )
            assert b"quarantine" in stack.call("purge", {}).body
            assert b"suspended" in stack.call("echo", {}, token=stack.token(agent="rogue")).body
            assert stack.call("echo", {"to": pseudonym}).result
            assert upstream.calls[-1].params["arguments"] == {"to": EMAIL}
            after = stack.rows(count=13)
            stack.customs("audit", "verify")
            stack.customs("audit", "export", "-o", tmp_path / "new.jsonl")
            assert not [alert for alert in lines(stack, "alerts") if alert["kind"] == "pipeline"]

    assert [row["hash"] for row in after[:9]] == [row["hash"] for row in before]
    for bundle in ("old.jsonl", "new.jsonl"):
        programs.customs("audit", "verify", tmp_path / bundle, "--key", tmp_path / "old.pem")
    exported = (tmp_path / "new.jsonl").read_text()
    assert "kept" in exported and "to-be-erased" not in exported
