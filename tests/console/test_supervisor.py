"""What the processes of one stack do together."""

import json
import signal

from tests.support.programs import eventually
from tests.support.stack import Stack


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
