"""As in docs/operations.md: a restored backup verifies, goes on, and cannot hide what it lacks."""

import contextlib
import json
import shutil
import subprocess

import chdb

from tests.support import clickhouse
from tests.support.programs import free_port
from tests.support.stack import EVERYTHING, Stack
from tests.support.trail import open_trail
from tests.support.upstream import Upstream, tool


def test_a_copy_of_the_data_directory_is_a_whole_backup(tmp_path):
    with Upstream([tool("echo")]).running() as upstream:
        routes = {"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}}
        old, new = Stack(tmp_path / "old", routes=routes), Stack(tmp_path / "new", routes=routes)
        with old.running():
            old.call("echo", {"to": "jane@example.com"})
        # Following links, as zip and scp do.
        subprocess.run(["tar", "-chzf", tmp_path / "backup.tgz", ".customs"], cwd=old.folder, check=True)
        with old.running():
            old.call("echo")
            saved, _lost = old.rows(count=2)
            (tmp_path / "key.pem").write_text(old.customs("keys", "public").stdout)
            (tmp_path / "later.jsonl").write_text(old.customs("audit", "checkpoint").stdout)
        shutil.rmtree(old.folder)

        subprocess.run(["tar", "-xzf", tmp_path / "backup.tgz"], cwd=new.folder, check=True)
        verify = ("audit", "verify", "--key", tmp_path / "key.pem")
        assert "complete up to" in new.customs(*verify).stdout
        with new.running():
            new.call("echo")
            assert new.rows(count=2)[0] == saved
            assert "complete up to" in new.customs(*verify).stdout
            assert "FAILED" in new.customs(*verify, "--checkpoint", tmp_path / "later.jsonl", code=1).stdout


def test_a_database_restored_from_clickhouses_own_backup_is_completed_by_a_replay(tmp_path):
    port, archive = free_port(), f"File('{tmp_path}/customs.zip')"
    settings = json.dumps({"clickhouse": {"url": f"http://127.0.0.1:{port}"}})
    allowed = tmp_path / "backups.xml"
    allowed.write_text(f"<clickhouse><backups><allowed_path>{tmp_path}</allowed_path></backups></clickhouse>")

    def administer(server, statement):
        with contextlib.closing(chdb.connect(f"{tmp_path / server}/engine?config-file={allowed}")) as engine:
            engine.query(statement)

    with open_trail(tmp_path, settings) as trail:
        with clickhouse.front(tmp_path / "old", port):
            trail.calls(2)
        administer("old", f"BACKUP DATABASE customs TO {archive}")
        with clickhouse.front(tmp_path / "old", port):
            trail.calls(1)
            rows = trail.rows()
        (tmp_path / "new").mkdir()
        administer("new", f"RESTORE DATABASE customs FROM {archive}")
        with clickhouse.front(tmp_path / "new", port):
            assert trail.rows() == rows[:2]
            assert [(each.kind, each.seq) for each in trail.verify().damage] == [("cut tail", 4)]
            trail.restart()
            trail.deliver(0)
            assert (trail.verify().damage, trail.rows()) == ([], rows)
