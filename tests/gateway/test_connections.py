"""Connections to an upstream are reused, and never carry one caller's bytes to the next."""

import contextlib
import json
import socketserver
import threading
import time

import pytest

from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import text_result


def http(body, kind=b"application/json"):
    return b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (kind, len(body), body)


def reply(message, text):
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": text_result(text)}).encode()


class Unruly(socketserver.StreamRequestHandler):
    """Each tool is one way to misbehave. An ordinary reply names the connection and the caller's word."""

    def handle(self):
        with contextlib.suppress(OSError):
            while head := list(iter(lambda: self.rfile.readline().strip(), b"")):
                length = next(int(line[15:]) for line in head if line.lower().startswith(b"content-length:"))
                message = json.loads(self.rfile.read(length))
                if self.answer(message, message["params"].get("name")):
                    return

    def answer(self, message, tool):
        word = message["params"].get("arguments", {}).get("word")
        usual = http(reply(message, f"{self.client_address[1]} {word}"))
        if tool == "cut_short":
            note = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {}}).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
            self.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n")
            for event in (b"data: %b\n\n" % data for data in (note, reply(message, "whole"))):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
                time.sleep(0.0005)
            return True
        if tool == "misaddressed":
            usual = http(reply({"id": "someone else's"}, "theirs"))
        elif tool == "large":
            usual = http(reply(message, "word " * 400_000))
        self.wfile.write(b"HTTP/1.1 103 Early Hints\r\n\r\n" * (tool == "hinted") + usual)
        if tool in ("repeats", "mumbles"):
            time.sleep(0.1)
            self.wfile.write(usual if tool == "repeats" else usual[:-5])
        return False


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Unruly) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}/mcp"
        route = {"upstream": url, "timeouts": {"idle": 1}, "agents": {"bot": EVERYTHING}}
        stack = Stack(tmp_path_factory.mktemp("connections"), routes={"crm": route})
        with stack.running("gateway"):
            yield stack
        server.shutdown()


def test_a_connection_is_reused(stack):
    assert len({stack.call(tool).text for tool in ("echo", "hinted", "echo", "echo")}) == 1


@pytest.mark.parametrize("tool", ["repeats", "mumbles"])
def test_what_a_server_sends_out_of_turn_reaches_nobody(stack, tool):
    assert stack.call(tool, {"word": "first"}, id=1).text.endswith("first")
    time.sleep(0.4)
    assert stack.call("echo", {"word": "second"}, id=1).text.endswith("second")


def test_a_reply_to_another_request_is_withheld_and_its_connection_dropped(stack):
    before, answer = stack.call("echo").text, stack.call("misaddressed", id=7)
    assert (answer.status, answer.json["id"]) == (502, 7) and b"theirs" not in answer.body
    assert stack.call("echo").text != before


def test_a_reply_that_arrived_is_delivered_though_its_stream_was_cut_short(stack):
    assert {stack.call("cut_short").text for _ in range(20)} == {"whole"}


def test_one_calls_timeout_does_not_fall_on_the_next(stack):
    assert len(stack.call("large").text) == 2_000_000
    time.sleep(1.3)
    assert stack.call("echo").status == 200
