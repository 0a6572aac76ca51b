"""The commands, as an operator and an auditor use them while the stack is stopped."""

import asyncio
import csv
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from console.cli import customs as group
from detectors import fingerprint
from infra.config_file import load_config
from infra.files import private_folder
from infra.keys import Keys
from infra.log import open_log
from infra.store import open_store
from schemas.errors import CustomsError
from schemas.log import Topic
from tests.support.programs import customs
from tests.support.traffic import call_events, finding

INTERFACE = """person agent server method target argument_classes result_classes protocol_version
    policy_version decision chain seq prev_hash hash call_id time reason outcome trace_id"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Three calls wait in a journal. Commands run in this process, to spare each the engine's start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("console.cli.base.configure_logging", lambda: None)
    (tmp_path / "customs.yaml").write_text("{}")
    config = load_config(tmp_path / "customs.yaml")
    found = finding("", fingerprint=fingerprint(Keys(config).ring("fingerprint")[0], "jane@example.com"))
    values = [
        *call_events("ada", findings=[found], closing={"decision": "redact", "classes": ["email"]}),
        *call_events("bob", target="=cmd\x1b[2J"),
        *call_events("ada", target="search", result=b"a private remark"),
    ]

    async def record():
        async with open_log(config) as log:
            for value in values:
                await log.append(Topic.EVENTS, "", value)

    asyncio.run(record())

    def run(line, code=0, **options):
        done = CliRunner().invoke(group, line.split() if isinstance(line, str) else line, **options)
        if isinstance(done.exception, CustomsError):
            assert done.exception.exit_code == code, done.exception
            return str(done.exception)
        assert done.exit_code == code, (done.output, done.exception)
        return done.stdout

    return run


def jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def test_reading_the_trail(run):
    rows = jsonl(run("audit calls --format jsonl"))
    assert [row["person"] for row in rows] == ["ada", "bob", "ada"]
    assert set(rows[0]) >= set(INTERFACE.split())
    assert jsonl(run("audit calls --format jsonl --person ada --limit 1 --since 1h")) == rows[2:]
    assert jsonl(run("audit calls --format jsonl --decision REDACT --class email")) == rows[:1]
    assert run("audit calls --format jsonl --until 2020-01-01") == ""
    table = list(csv.DictReader(run("audit calls --format csv").splitlines()))
    assert set(table[0]) >= set(INTERFACE.split())
    assert table[1]["target"] == "'=cmd\\u001b[2J"
    for line in ("audit calls", "audit lineage --person bob", ["sql", "SELECT target FROM calls"]):
        assert "=cmd\\u001b[2J" in run(line)
    assert [event["kind"] for event in jsonl(run(f"audit show {rows[0]['call_id']}"))] == ["call", "close"]
    run("keys rotate fingerprint")
    [sighting] = jsonl(run("audit lineage --value - --format jsonl", input="JANE@example.com\r\n"))
    assert (sighting["call_id"], sighting["direction"]) == (rows[0]["call_id"], "returned")
    run("audit calls --since 1h --until 2h", code=2)


def test_erasing_one_call_and_exporting_one_person(run):
    bobs = jsonl(run("audit calls --format jsonl --person bob"))[0]["call_id"]
    assert "no call has the id" in run(f"audit erase --call {'0' * 32} --yes", code=1)
    assert "Erased 2 bodies" in run(f"audit erase --call {bobs.upper()} --yes")
    assert [event["erased"] for event in jsonl(run(f"audit show {bobs}"))] == [True, True]
    run("audit export --person ada -o ada.jsonl")
    assert "inclusion, not completeness" in run("audit verify ada.jsonl")
    assert "bob" not in Path("ada.jsonl").read_text()


def test_erasing_exporting_and_verifying(run, tmp_path):
    def on_disk():
        files = (path for path in (tmp_path / ".customs").rglob("*") if path.is_file())
        return [path for path in files if b"a private remark" in path.read_bytes()]

    with open_store(load_config(tmp_path / "customs.yaml")) as store:
        store.command("ALTER TABLE bodies MODIFY COLUMN body CODEC(NONE)")  # so that a search can see it
    (copy := private_folder(tmp_path / ".customs/damaged") / "events-0.db").write_text("a private remark")
    preview = run("audit erase --person ada --dry-run")
    assert "4 bodies, of 2 calls" in preview and f"also deletes {copy}" in preview and copy.exists()
    assert "nothing was erased" in run("audit erase --person ada", code=1)
    assert "no records" in run("audit erase --person nobody --yes", code=1)
    assert "6 checked, 0 erased" in run("audit verify")
    (tmp_path / "kept.jsonl").write_text(run("audit checkpoint"))
    run("keys rotate checkpoint")
    assert on_disk()
    assert "Erased 4 bodies" in run("audit erase --person ada", input="y\n")
    assert on_disk() == []
    assert run("audit lineage --value jane@example.com --format jsonl") == ""
    assert "2 checked, 4 erased" in run("audit verify --checkpoint kept.jsonl")
    assert (
        run(["sql", "SELECT person FROM events WHERE kind = 'erasure'", "--format", "csv"]) == "person\nada\n"
    )

    auditor = tmp_path / "auditor"
    auditor.mkdir()
    run("audit export -o auditor/all.jsonl")
    (auditor / "key.pem").write_text(run("keys public"))
    done = customs(
        "audit", "verify", "all.jsonl", "--key", "key.pem", "--checkpoint", "../kept.jsonl", cwd=auditor
    )
    assert "complete up to" in done.stdout
    assert sorted(path.name for path in auditor.iterdir()) == ["all.jsonl", "key.pem"]

    with open_store(load_config(tmp_path / "customs.yaml")) as store:
        store.command("ALTER TABLE records UPDATE record = replaceOne(record, 'bob', 'eve') WHERE seq = 2")
    assert "edited record" in (verdict := run("audit verify", code=1))
    assert "seq 2" in verdict
    run("audit export -o damaged.jsonl", code=1)
    assert "edited record" in run("audit verify damaged.jsonl", code=1)
