"""Files that go missing or are damaged while Customs is stopped, as the operator then finds it."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from infra.keys import Keys, MissingKey
from schemas.config import Config
from tests.support.programs import eventually, free_port
from tests.support.stack import EVERYTHING, Stack, fetch
from tests.support.upstream import Upstream, tool


@pytest.fixture
def upstream():
    with Upstream([tool("echo"), tool("other")]).running() as upstream:
        yield upstream


@pytest.fixture
def stack(tmp_path, upstream):
    return Stack(tmp_path, routes={"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}})


def lines(stack, *command):
    return [json.loads(line) for line in stack.customs(*command, "--format", "jsonl").stdout.splitlines()]


def calls(stack, count):
    assert [stack.call("echo", {}).status for _ in range(count)] == [200] * count


def test_a_wrong_count_then_a_zeroed_header_then_no_journal_at_all(stack):
    def flip_a_count(path):
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE batches SET count = count + 64 WHERE next = (SELECT max(next) FROM batches)")

    def zero_the_header(path):
        path.write_bytes(bytes(100) + path.read_bytes()[100:])

    folder = stack.folder / ".customs/journal"
    for number, damage in enumerate((flip_a_count, zero_the_header), 1):
        with stack.running("gateway"):
            calls(stack, 3)
        damage(min(folder.glob("events-*.db")))
        with stack.running():
            calls(stack, 2)
            assert len(stack.rows(count=5 * number)) == 5 * number
    assert [alert["rule"] for alert in lines(stack, "alerts")] == ["journal.damaged"] * 2
    shutil.rmtree(folder)
    with stack.running():
        calls(stack, 2)
        assert len(stack.rows(count=12)) == 12
        assert {alert["rule"] for alert in eventually(lambda: lines(stack, "alerts"))} == {"journal.deleted"}
    stack.customs("audit", "verify")


def test_a_lost_seal_key_is_named_and_after_a_reset_the_pins_stand(stack, upstream):
    with stack.running("gateway"):
        calls(stack, 1)
    assert "is not lost" in stack.customs("keys", "reset", "seal", code=1).stderr
    (path := stack.folder / ".customs/keys/seal.json").unlink()
    said = stack.customs("gateway", code=2).stderr
    assert f"{path} is missing" in said and "customs keys reset seal" in said and not path.exists()

    stack.customs("keys", "reset", "seal")
    upstream.tools[1] = tool("other", "Changed meanwhile.")
    with stack.running("gateway"):
        assert [each["name"] for each in stack.send("tools/list").result["tools"]] == ["echo"]
        calls(stack, 1)
        assert "Changed meanwhile." in stack.customs("tools", "diff", "crm", "other").stdout
        stack.customs("tools", "approve", "crm", "other")
        eventually(lambda: len(stack.send("tools/list").result["tools"]) == 2)
    assert lines(
        stack, "sql", "SELECT count() AS resets FROM records WHERE record LIKE '%action.reset%'"
    ) == [{"resets": 1}]


def test_a_lost_checkpoint_key_is_waited_for_and_the_record_verifies_either_way(stack):
    path, port = stack.folder / ".customs/keys/checkpoint.json", free_port()
    with stack.running("gateway"):
        calls(stack, 2)
        stack.rows(count=2)
        away = path.rename(stack.folder / "away.json")
        with stack.running("processors", "--health-listen", f"127.0.0.1:{port}", port=port):
            calls(stack, 2)
            eventually(
                lambda: b"checkpoint.json is missing" in fetch(f"http://127.0.0.1:{port}/healthz").body
            )
            assert not path.exists()
            away.rename(path)
            stack.rows(count=4)
        stack.customs("audit", "verify")
        path.unlink()
        assert "customs keys reset checkpoint" in stack.customs("audit", "verify", code=2).stderr
        stack.customs("keys", "reset", "checkpoint")
        calls(stack, 2)
        assert len({row["chain"] for row in stack.rows(count=6)}) == 1
    stack.customs("audit", "verify")
    assert stack.customs("keys", "public").stdout.count("BEGIN PUBLIC KEY") == 2

    # As the first release left it, with no note of which keys were used.
    for folder in ("used-keys", "keys"):
        shutil.rmtree(stack.folder / ".customs" / folder)
    for purpose in ("seal", "control", "checkpoint"):
        with pytest.raises(MissingKey):
            Keys(Config(data_dir=stack.folder / ".customs")).ring(purpose)
