"""What the processes of one stack do together."""

import json
import signal

import psutil

from tests.support.programs import eventually
from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import Upstream, tool


def test_a_hangup_reaches_every_process(tmp_path):
    """The file does not change, only a file that it reads: so each reload here comes from the signal."""
    (address := tmp_path / "listen").write_text(listen := Stack(tmp_path).settings["listen"])
    stack = Stack(tmp_path, workers=2, listen="${file:listen}")

    def refusals():
        lines = [json.loads(line) for line in stack.log.read_text().splitlines() if line.startswith("{")]
        return sum("a change of listen" in line["message"] for line in lines)

    with stack.running() as up:
        eventually(lambda: "processing the journal" in stack.log.read_text())
        address.write_text(listen.replace("127.0.0.1", "localhost"))
        up.send_signal(signal.SIGHUP)
        eventually(lambda: refusals() == 4, what="the console, the processors and two workers")
        assert up.poll() is None


def test_killed_processors_are_restarted_and_callers_notice_nothing(tmp_path):
    with Upstream([tool("echo")]).running() as upstream:
        stack = Stack(tmp_path, routes={"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}})
        with stack.running() as up:
            eventually(lambda: "processing the journal" in stack.log.read_text())
            [processors] = [it for it in psutil.Process(up.pid).children() if "processors" in it.cmdline()]
            processors.kill()
            assert stack.call("echo", {"n": 1}).text == '{"n": 1}'
            eventually(lambda: stack.log.read_text().count("processing the journal") == 2)
            assert [row["outcome"] for row in stack.rows(count=1)] == ["ok"]
        assert up.returncode == 0
