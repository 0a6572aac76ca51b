import hashlib
import os
import signal
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from tests.support.programs import CUSTOMS, customs, need
from tests.support.stack import Stack
from tests.support.third_party import python_bin, run


def launch(stack, *argv, **options):
    return customs("launch", "-c", stack.path, "--", *argv, **options)


def policy(command, **more):
    return {"servers": {"mine": {"command": str(command), "users": ["*"], **more}}}


async def test_the_official_client_uses_the_git_server_and_other_arguments_are_refused(tmp_path):
    need("git")
    program, repository = python_bin() / "mcp-server-git", tmp_path / "repos/one"
    run("git", "init", "-b", "trunk", repository)
    stack = Stack(
        tmp_path, launch=policy(program, args=["--repository", f"{tmp_path}/repos/*"], env=["PATH"])
    )
    arguments = ["launch", "-c", str(stack.path), "--", str(program), "--repository", str(repository)]
    async with Client(StdioServerParameters(command=CUSTOMS, args=arguments)) as client:
        assert (
            "trunk" in (await client.call_tool("git_status", {"repo_path": str(repository)})).content[0].text
        )
    for other in (["--repository", "/etc"], ["--repository", f"{tmp_path}/repos/.."], []):
        assert "launch refused" in launch(stack, program, *other, code=1).stderr
    assert [event["record"]["decision"] for event in stack.events("launch")] == [
        "pass",
        "block",
        "block",
        "block",
    ]
    assert "verified" in stack.customs("audit", "verify").stdout and not stack.rows()


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "server"
    path.write_text('#!/bin/sh\necho "$KEPT,$DROPPED"\nread line\necho "$line"\nexit 7\n')
    path.chmod(0o755)
    return path


def test_streams_signals_and_the_exit_code_are_the_servers_own(tmp_path, script):
    (tmp_path / "link").symlink_to(script)
    stack = Stack(
        tmp_path, launch=policy(script, env=["KEPT"], sha256=hashlib.sha256(script.read_bytes()).hexdigest())
    )
    environment = os.environ | {"KEPT": "a", "DROPPED": "b"}
    assert launch(stack, tmp_path / "link", stdin="hi\n", env=environment, code=7).stdout == "a,\nhi\n"
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])  # chDB blocks it, and children inherit that
    with subprocess.Popen([CUSTOMS, "launch", "-c", stack.path, script], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGPIPE)
        assert process.wait(30) == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"sha256": "0" * 64}, "digest"), ({"users": []}, "user"), (None, "no `launch` policy")],
)
def test_anything_else_is_refused(tmp_path, script, change, cause):
    done = launch(Stack(tmp_path, launch=change and policy(script, **change)), script, code=1)
    assert cause in done.stderr and not done.stdout


def test_another_machine_records_through_the_gateway_or_does_not_launch(tmp_path, script):
    gateway = Stack(
        tmp_path / "gateway", routes={"crm": {"upstream": "http://127.0.0.1:1/mcp", "agents": {"bot": {}}}}
    )
    laptop = Stack(tmp_path / "laptop", launch=policy(script, args=["*"]) | {"gateway": gateway.base})
    environment = os.environ | {"CUSTOMS_TOKEN": gateway.token()}
    assert "cannot be recorded" in launch(laptop, script, "x", env=environment, code=1).stderr
    with gateway.running("gateway"):
        assert "401" in launch(laptop, script, "x", env=environment | {"CUSTOMS_TOKEN": "x"}, code=1).stderr
        launch(laptop, script, "ana@corp.example", stdin="", env=environment, code=7)
    (event,) = gateway.events("launch")
    assert event["record"]["person"] == "person-1" and "REDACTED:email" in event["body"]["payload"]
    assert not (laptop.folder / ".customs").exists()
